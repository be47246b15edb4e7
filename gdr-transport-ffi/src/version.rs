//! The version, as compiled against and as loaded.

use std::ffi::c_char;

/// The version of this header, as major * 1000000 + minor * 1000 + patch.
pub const GDRT_VERSION: u32 = 1000;

/// The version of the loaded library, in the form of `GDRT_VERSION`.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_version() -> u32 {
    GDRT_VERSION
}

/// The version of the loaded library, as "major.minor.patch". The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_version_string() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_number_is_the_packages_version() {
        let parts = [env!("CARGO_PKG_VERSION_MAJOR"), env!("CARGO_PKG_VERSION_MINOR"), env!("CARGO_PKG_VERSION_PATCH")];
        assert_eq!(super::GDRT_VERSION, parts.iter().fold(0, |sum, part| sum * 1000 + part.parse::<u32>().unwrap()));
    }
}
