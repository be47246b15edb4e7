fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // libfabric unloads its providers at exit, when the threads of an endpoint that was never closed still run.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
