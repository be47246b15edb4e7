//! The code in the README and the manual compiles.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

struct Block {
    page: String,
    line: usize,
    language: String,
    code: String,
}

fn blocks_in(language: &str) -> Vec<Block> {
    let names = fs::read_dir(format!("{ROOT}/docs")).unwrap().map(|entry| entry.unwrap().file_name());
    let pages = names.map(|name| format!("docs/{}", name.display())).filter(|page| page.ends_with(".md"));
    let mut blocks = Vec::new();
    for page in pages.chain(["README.md".into()]) {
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
fn all_rust_code_is_a_doctest() {
    for Block { page, .. } in blocks_in("rust") {
        assert!(include_str!("../manual.rs").contains(&format!("\"../{page}\"")), "add {page} to examples/manual.rs");
    }
}

#[test]
fn all_c_code_compiles() {
    for Block { page, line, code, .. } in blocks_in("c") {
        let mut cc = Command::new("cc");
        cc.args("-std=c99 -pedantic -Wall -Wextra -Werror -fsyntax-only -x c - -I".split(' '));
        let mut cc = cc.arg(format!("{ROOT}/gdr-transport-ffi/include")).stdin(Stdio::piped()).spawn().unwrap();
        let includes = "#include <gdrtransport.h>\n#include <stdio.h>";
        write!(cc.stdin.take().unwrap(), "{includes}\n#line {line} \"{page}\"\n{code}").unwrap();
        assert!(cc.wait().unwrap().success(), "the code at {page}:{line} does not compile");
    }
}
