//! The library keeps the structure that `docs/architecture.md` describes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

const LIBRARY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../gdr-transport");
const PURE_STD: &[&str] =
    &["array", "cell", "cmp", "collections", "fmt", "hash", "iter", "marker", "mem", "num", "ops", "time"];
const PURE_CRATES: &[&str] =
    &["derive_more", "proptest", "rustc_hash", "slab", "smallvec", "smart_default", "strum", "thiserror", "zerocopy"];

/// The row of each module, from 0 at the top.
fn rows() -> BTreeMap<&'static str, usize> {
    let lines = include_str!("../../docs/architecture.md").lines();
    let table = lines.skip_while(|line| !line.starts_with("| in `gdr-transport/src`")).skip(2);
    let cells = table.map_while(|line| line.split('|').nth(1));
    let names = |cell: &'static str| cell.split('`').skip(1).step_by(2);
    cells.enumerate().flat_map(|(row, cell)| names(cell).map(move |name| (name, row))).collect()
}

/// Each file's path within `src`, and its code without comments or an inline module of tests.
fn sources() -> Vec<(PathBuf, String)> {
    let root = Path::new(LIBRARY).join("src");
    let (mut paths, mut sources) = (vec![root.clone()], Vec::new());
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|it| it == "rs") && path != root.join("lib.rs") {
            let text = fs::read_to_string(&path).unwrap();
            let lines = text.lines().take_while(|line| *line != "mod tests {");
            let code = lines.filter(|line| !line.trim().starts_with("//")).flat_map(|line| [line, "\n"]).collect();
            sources.push((path.strip_prefix(&root).unwrap().into(), code));
        }
    }
    sources
}

fn module_of(file: &Path) -> &str {
    file.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs")
}

fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// The name after each `prefix` in `code`. A group in braces gives an empty one, which no list allows.
fn names_after<'a>(prefix: &'a str, code: &'a str) -> impl Iterator<Item = &'a str> {
    let starts = code.match_indices(prefix).map(|(at, _)| at).filter(|at| !code[..*at].ends_with(is_in_name));
    starts.map(|at| code[at + prefix.len()..].split(|it| !is_in_name(it)).next().unwrap())
}

#[test]
fn imports_point_down_the_table() {
    let (rows, sources) = (rows(), sources());
    for name in rows.keys() {
        assert!(sources.iter().any(|(file, _)| module_of(file) == *name), "the table's `{name}` is not in the tree");
    }
    // `fuzzing` is not in the product, and both uses the layers and is used by their tests.
    for (file, code) in sources.iter().filter(|(file, _)| module_of(file) != "fuzzing") {
        let own = rows.get(module_of(file)).unwrap_or_else(|| panic!("{file:?} is in no row of the table"));
        let depth = file.iter().count() - usize::from(file.ends_with("mod.rs"));
        for root in ["crate::", &"super::".repeat(depth)] {
            for name in names_after(root, code).filter(|name| *name != "fuzzing") {
                // What `lib.rs` re-exports counts as the top row.
                assert!(rows.get(name).unwrap_or(&0) >= own, "{file:?} imports `{root}{name}`, which is above it");
            }
        }
    }
}

#[test]
fn protocol_and_route_are_pure() {
    let manifest = fs::read_to_string(format!("{LIBRARY}/Cargo.toml")).unwrap().replace('-', "_");
    let keys = manifest.lines().skip_while(|line| *line != "[dependencies]").filter_map(|it| it.split_once([' ', '.']));
    let impure: Vec<_> = keys.map(|(name, _)| name).filter(|name| !PURE_CRATES.contains(name)).collect();
    assert!(impure.contains(&"libc"), "the dependencies were not found");

    for (file, code) in sources().iter().filter(|(file, _)| matches!(module_of(file), "protocol" | "route")) {
        assert!(!file.ends_with("mod.rs") || code.contains("#![forbid(unsafe_code)]"), "{file:?} allows unsafe code");
        for name in names_after("std::", code) {
            assert!(PURE_STD.contains(&name), "{file:?} uses `std::{name}`");
        }
        for name in &impure {
            assert!(names_after(&format!("{name}::"), code).next().is_none(), "{file:?} uses `{name}`");
        }
        for name in code.split(|it| !is_in_name(it)) {
            assert!(!["Instant", "SystemTime", "println", "eprintln"].contains(&name), "{file:?} uses `{name}`");
        }
    }
}

#[test]
fn every_thread_is_started_with_signals_blocked() {
    let is_product = |file: &Path| !file.iter().any(|part| part == "tests" || part == "tests.rs");
    for (file, code) in sources().iter().filter(|(file, _)| is_product(file) && !file.ends_with("os/thread.rs")) {
        for call in ["thread::spawn", "thread::Builder", "thread::scope"] {
            assert!(!code.contains(call), "{file:?} uses `{call}`; use `os::spawn`");
        }
    }
}

fn product_sources() -> Vec<(PathBuf, String)> {
    let is_test = |file: &Path| ["tests", "fuzzing", "simulation"].iter().any(|it| file.to_str().unwrap().contains(it));
    sources().into_iter().filter(|(file, _)| !is_test(file)).collect()
}

fn names(code: &str) -> impl Iterator<Item = &str> {
    code.split(|it| !is_in_name(it))
}

#[test]
fn paths_do_not_name_the_worker_and_the_engine_names_no_plan_or_link() {
    for (file, code) in product_sources() {
        match module_of(&file) {
            "path" => assert!(!names(&code).any(|name| ["Worker", "Engine", "Env"].contains(&name)), "{file:?}"),
            "engine" => {
                assert!(!names(&code).any(|name| name == "Plan"), "{file:?} names a plan");
                assert_eq!(names_after("Link::", &code).next(), None, "{file:?} names a link");
            }
            _ => {}
        }
    }
}

/// The module of a file, such as `["engine", "sends"]` for `engine/sends/mod.rs`.
fn module_path(file: &Path) -> Vec<&str> {
    file.iter().map(|part| part.to_str().unwrap().trim_end_matches(".rs")).filter(|part| *part != "mod").collect()
}

#[test]
fn the_engine_and_the_paths_have_no_import_cycle() {
    let sources = product_sources();
    let modules: BTreeMap<Vec<&str>, &str> = sources
        .iter()
        .filter(|(file, _)| matches!(module_of(file), "engine" | "path"))
        .map(|(file, code)| (module_path(file), code.as_str()))
        .collect();
    // A module depends on its children, and on the longest module that each of its paths begins with.
    let depends_on = |module: &[&str], other: &[&str]| {
        let (absolute, sibling) =
            (format!("crate::{}::", other.join("::")), format!("super::{}::", other[other.len() - 1]));
        let is_sibling = module[..module.len() - 1] == other[..other.len() - 1];
        let leads_further = |next: &str| modules.contains_key(&[other, &[next]].concat());
        let is_parent = module[..module.len() - 1] == *other;
        other[..other.len() - 1] == *module
            || names_after(&absolute, modules[module]).any(|next| !leads_further(next))
            || (is_sibling && modules[module].contains(&sibling))
            || (is_parent && names_after("super::", modules[module]).any(|next| !leads_further(next)))
    };
    let mut left: Vec<&Vec<&str>> = modules.keys().collect();
    assert!(left.len() > 30, "the modules were not found");
    while let Some(leaf) = left.iter().position(|module| !left.iter().any(|other| depends_on(module, other))) {
        left.remove(leaf);
    }
    assert!(left.is_empty(), "these are in a cycle, or import from one: {left:?}");
}

#[test]
fn no_type_has_its_methods_in_more_than_three_files() {
    let sources = product_sources();
    let mut files: BTreeMap<(&str, Option<&str>), BTreeSet<&Path>> = BTreeMap::new();
    for (file, code) in &sources {
        for line in code.lines().filter(|line| line.starts_with("impl") && !line.contains(" for ")) {
            let type_name = line.split_once("> ").filter(|_| line.starts_with("impl<")).map_or(&line[5..], |it| it.1);
            // Two modules may each define a type of this name.
            let name = names(type_name).next().unwrap();
            let defines =
                |code: &str| ["struct ", "enum "].iter().any(|kind| names_after(kind, code).any(|it| it == name));
            let own = sources.iter().any(|(other, code)| module_of(other) == module_of(file) && defines(code));
            files.entry((name, own.then(|| module_of(file)))).or_default().insert(file);
        }
    }
    assert!(
        files.contains_key(&("Worker", Some("engine"))) && files.contains_key(&("Device", Some("gpu"))),
        "the types were not found"
    );
    files.retain(|_, files| files.len() > 3);
    assert!(files.is_empty(), "{files:?}");
}

#[test]
fn every_log_record_waits_for_the_lock_to_be_released() {
    for (file, code) in product_sources().iter().filter(|(file, _)| module_of(file) != "log") {
        let events = names_after("tracing::", code).filter(|name| *name != "level_filters").count();
        assert!(events <= code.matches("log::defer(").count(), "{file:?} logs directly; use the macros in `log`");
    }
}
