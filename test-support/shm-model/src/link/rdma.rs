//! Not part of the model.

pub struct Registration;
