//! The code in the README and the manual compiles, and their links lead somewhere.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

struct Block {
    page: String,
    line: usize,
    language: String,
    code: String,
}

fn pages() -> impl Iterator<Item = String> {
    let names = fs::read_dir(format!("{ROOT}/docs")).unwrap().map(|entry| entry.unwrap().file_name());
    let pages = names.map(|name| format!("docs/{}", name.display())).filter(|page| page.ends_with(".md"));
    pages.chain(["README.md".into(), "CHANGELOG.md".into()])
}

/// The text of a page outside its blocks of code.
fn prose_of(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

fn has_anchor(page: &Path, anchor: &str) -> bool {
    let is_kept = |letter: &char| letter.is_alphanumeric() || "-_".contains(*letter);
    prose_of(page).lines().filter(|line| line.starts_with('#')).any(|heading| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.chars().filter(is_kept).eq(anchor.chars())
    })
}

fn blocks_in(language: &str) -> Vec<Block> {
    let mut blocks = Vec::new();
    for page in pages() {
        let text = fs::read_to_string(format!("{ROOT}/{page}")).unwrap();
        let mut lines = (1..).zip(text.lines());
        while let Some((line, tags)) = lines.find_map(|(at, line)| Some((at + 1, line.trim().strip_prefix("```")?))) {
            let body = lines.by_ref().map(|(_, line)| line).take_while(|line| line.trim() != "```");
            let (language, code) = (tags.split(',').next().unwrap().into(), body.flat_map(|it| [it, "\n"]).collect());
            assert!(!tags.contains("ignore"), "{page}:{line} would not be compiled");
            blocks.push(Block { page: page.clone(), line, language, code });
        }
    }
    blocks.retain(|block| block.language == language);
    assert!(!blocks.is_empty(), "no page has {language} code");
    blocks
}

#[test]
fn every_link_leads_somewhere() {
    let mut broken = Vec::new();
    for page in pages() {
        let path = Path::new(ROOT).join(&page);
        let prose = prose_of(&path);
        let links = prose.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            if !target.exists() || !(anchor.is_empty() || has_anchor(&target, anchor)) {
                broken.push(format!("{page}: {link}"));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn all_rust_code_is_a_doctest() {
    for Block { page, .. } in blocks_in("rust") {
        assert!(include_str!("../manual.rs").contains(&format!("\"../{page}\"")), "add {page} to examples/manual.rs");
    }
}

#[test]
fn all_c_code_compiles() {
    // `scripts/test-ofi` runs the one that needs an MPI.
    for Block { page, line, code, .. } in blocks_in("c").into_iter().filter(|it| !it.code.contains("<mpi.h>")) {
        let mut cc = Command::new("cc");
        cc.args("-std=c99 -pedantic -Wall -Wextra -Werror -fsyntax-only -x c - -I".split(' '));
        let mut cc = cc.arg(format!("{ROOT}/gdr-transport-ffi/include")).stdin(Stdio::piped()).spawn().unwrap();
        let includes = "#include <gdrtransport.h>\n#include <stdio.h>";
        write!(cc.stdin.take().unwrap(), "{includes}\n#line {line} \"{page}\"\n{code}").unwrap();
        assert!(cc.wait().unwrap().success(), "the code at {page}:{line} does not compile");
    }
}
