fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Stream threads outlive a dlclose, so the code has to as well.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1");
}
