//! Runs `gdrt` as a user would.

mod device;
mod doctor;
mod host;
mod processes;
mod rig;
mod run;
