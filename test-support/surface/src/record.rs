//! A file of released promises, one a line.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};

pub type Promises = BTreeSet<String>;

pub struct Record {
    path: PathBuf,
    released: Promises,
}

impl Record {
    pub fn read(path: &Path) -> Result<Self> {
        let text = fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?;
        Ok(Self { path: path.into(), released: text.lines().map(str::to_owned).collect() })
    }

    /// Reports the differences, and tells whether the record then matches. With `adds` it records additions. It never
    /// takes a line out, so no break can be recorded by habit.
    pub fn compare(&self, present: &Promises, adds: bool) -> Result<bool> {
        let path = self.path.display();
        let [gone, new] = [&self.released - present, present - &self.released];
        gone.iter().for_each(|line| println!("- {line}"));
        new.iter().for_each(|line| println!("+ {line}"));
        if !gone.is_empty() {
            println!("{path}: BROKEN. Programs rely on the lines marked -; keep those, and add the new beside them");
        } else if new.is_empty() {
            println!("{path}: all {} promises hold", present.len());
        } else if adds {
            let text: String = present.iter().flat_map(|line| [line, "\n"]).collect();
            fs::write(&self.path, text).with_context(|| format!("cannot write {path}"))?;
            println!("{path}: recorded the lines marked +");
        } else {
            println!("{path}: the lines marked + are new; if they can be kept for ever, run scripts/surface --record");
        }
        Ok(gone.is_empty() && (new.is_empty() || adds))
    }
}
