//! `GDRT_LOG`. The library installs no subscriber, but those built on it that do must read the variable alike.

use tracing::level_filters::LevelFilter;

use super::values::tidy;
use crate::error::{Error, ErrorKind, Result};

/// The level that `text` names, or with `None`, that the variable does.
///
/// Not part of the API: it is for the C library, the libfabric provider and `gdrt`.
pub fn log_level(text: Option<&str>) -> Result<LevelFilter> {
    let variable = std::env::var_os("GDRT_LOG").unwrap_or_default();
    let text = text.map_or_else(|| variable.to_string_lossy(), Into::into);
    match &*tidy(&text) {
        "off" | "none" | "no" | "false" | "quiet" | "0" => Ok(LevelFilter::OFF),
        "error" | "errors" | "err" | "1" => Ok(LevelFilter::ERROR),
        "" | "warn" | "warning" | "warnings" | "2" => Ok(LevelFilter::WARN),
        "info" | "3" => Ok(LevelFilter::INFO),
        "debug" | "4" => Ok(LevelFilter::DEBUG),
        "trace" | "all" | "5" => Ok(LevelFilter::TRACE),
        _ => {
            let expected = "off, error, warn, info, debug or trace";
            Err(Error::new(ErrorKind::Config, format_args!("GDRT_LOG is {text:?}; expected {expected}")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_level_is_read_as_people_type_it() {
        let levels = [" ", "'Warning'", "none", " DEBUG\n", "5"].map(|text| log_level(Some(text)).unwrap().to_string());
        assert_eq!(levels, ["warn", "warn", "off", "debug", "trace"]);
        assert!(log_level(Some("loud\n")).unwrap_err().to_string().starts_with(r#"GDRT_LOG is "loud\n"; expected"#));
    }
}
