use std::env;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

/// It changes only if the ABI breaks, whatever the package's version does.
const SONAME: &str = "libgdrtransport.so.0";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{SONAME}");
    // Background threads and thread-local destructors may outlive a dlclose, so the code has to as well.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");

    // The loader asks for the SONAME, so this link lets a program run straight from the target directory.
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    if let Some(profile_dir) = out_dir.ancestors().find(|dir| dir.ends_with("build")).and_then(|dir| dir.parent()) {
        _ = symlink("libgdrtransport.so", profile_dir.join(SONAME));
    }
}
