//! Keeps the committed header equal to what the sources give. `UPDATE_HEADER=1` rewrites it.

use std::path::Path;
use std::{env, fs};

#[test]
fn the_header_is_up_to_date() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let mut generated = Vec::new();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    builder.generate().unwrap().write(&mut generated);
    // Rust shares a handle between threads by `&`, which cbindgen turns into a `const` that would mislead in C.
    let handles = ["gdrt_context", "gdrt_endpoint", "gdrt_halo", "gdrt_listener", "gdrt_queue", "gdrt_world"];
    let generated = handles.iter().fold(String::from_utf8(generated).unwrap(), |text, handle| {
        text.replace(&format!("const struct {handle} *"), &format!("struct {handle} *"))
    });

    let path = root.join("include/gdrtransport.h");
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    let committed = fs::read_to_string(&path).unwrap();
    let remedy = "run UPDATE_HEADER=1 cargo test -p gdr-transport-ffi --test header";
    for (number, (committed, generated)) in committed.lines().zip(generated.lines()).enumerate() {
        assert_eq!(committed, generated, "line {} of the header is out of date; {remedy}", number + 1);
    }
    assert_eq!(committed.len(), generated.len(), "the header's end is out of date; {remedy}");
}
