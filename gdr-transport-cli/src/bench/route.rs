//! The way that a message took, as both sides saw it.

use gdr_transport::{Path, Transfer};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub path: Name,
    pub method: Name,
    pub reason: Option<Name>,
}

impl Route {
    pub fn of(transfer: Transfer) -> Self {
        Self {
            path: transfer.path().name().into(),
            method: transfer.method().name().into(),
            reason: transfer.reason().map(|reason| reason.name().into()),
        }
    }

    /// The receiver has seen both buffers, so its report stands, unless only the sender knew of a GPU or a reason.
    pub fn agreed(sender: Self, receiver: Self) -> Self {
        if sender.path == receiver.path {
            Self { reason: receiver.reason.or(sender.reason), ..receiver }
        } else if receiver.path.as_str() == Path::Host.name() {
            sender
        } else {
            receiver
        }
    }
}

/// One of the library's names. A peer's is checked, since it ends up in tables and spreadsheets.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&'static str> for Name {
    fn from(name: &'static str) -> Self {
        Self(name.to_owned())
    }
}

impl TryFrom<String> for Name {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let plain = name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.len() <= 32
            && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '-');
        plain.then_some(Self(name)).ok_or("a name is a letter and up to 31 more letters, digits and hyphens")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(path: &'static str, reason: Option<&'static str>) -> Route {
        Route { path: path.into(), method: "eager".into(), reason: reason.map(Name::from) }
    }

    #[test]
    fn the_side_that_knows_is_believed() {
        let (host, staged, explained) =
            (route("host", None), route("staged", None), route("staged", Some("shared-gpu")));
        assert_eq!(Route::agreed(host.clone(), staged.clone()), staged);
        assert_eq!(Route::agreed(staged.clone(), host), staged);
        assert_eq!(Route::agreed(explained.clone(), staged), explained);
    }

    #[test]
    fn only_plain_names_are_accepted() {
        assert_eq!(serde_json::from_str::<Name>(r#""cuda-ipc""#).unwrap().as_str(), "cuda-ipc");
        for name in ["", "=1+1", "-a", "a,b", "a\n", &"a".repeat(33)] {
            assert!(serde_json::from_value::<Name>(name.into()).is_err(), "{name:?}");
        }
    }
}
