//! The secret that peers prove to each other, and where it comes from.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::address::hex;
use crate::config::Settings;
use crate::error::{Error, ErrorKind, Result, with_remedy};
use crate::os::{Socket, check_file_size, random};

const MAX_FILE_LEN: u64 = 4096;

#[derive(Clone)]
pub(super) struct Secret {
    pub key: [u8; 32],
    pub source: Source,
}

/// A source's position is its code on the wire.
#[derive(Debug, Clone, strum::EnumDiscriminants)]
pub(super) enum Source {
    Address,
    Variable,
    File(PathBuf),
    RootVariable,
    /// There is no secret. The peers are on one host, and the kernel vouches that they are one user.
    User,
}

impl Source {
    pub fn code(&self) -> u8 {
        SourceDiscriminants::from(self) as u8
    }

    /// Words the failure of a proof. A code is all that the peer tells of its own source, if it tells anything.
    pub fn describe_mismatch(&self, their_code: Option<u8>) -> String {
        let places =
            ["its address", "GDRT_SECRET", "its secret file", "GDRT_ROOT_SECRET", "its user id, for lack of a home"];
        let place = |code: u8| *places.get(usize::from(code)).unwrap_or(&"an unknown place");
        let ours = match self {
            Self::Address => "the address".into(),
            Self::User => "the user id, for lack of a home".into(),
            Self::File(path) => format!("the file {path:?}"),
            variable => place(variable.code()).into(),
        };
        let theirs = their_code.map(|code| format!(", and the peer's from {}", place(code))).unwrap_or_default();
        let is_root = [Some(self.code()), their_code].contains(&Some(Self::RootVariable.code()));
        let variable = if is_root { "GDRT_ROOT_SECRET" } else { "GDRT_SECRET" };
        format!("the peer has another secret: ours came from {ours}{theirs}; give both the same {variable}")
    }
}

impl Secret {
    pub fn new(material: &[u8], source: Source) -> Self {
        Self { key: blake3::derive_key("gdr-transport 2026 handshake secret", material), source }
    }

    /// The secret for meeting at a job's root address.
    pub fn for_root(settings: &Settings) -> Result<Self> {
        match &*settings.root_secret.0 {
            "" => Self::shared(settings),
            given => Ok(Self::new(given.as_bytes(), Source::RootVariable)),
        }
    }

    /// Whether a root has no secret: none is set, and there is no home directory that could hold the file.
    pub fn is_lacking_for_root(settings: &Settings) -> bool {
        use io::ErrorKind::{
            NotADirectory, NotFound, PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull,
        };
        if !settings.root_secret.0.is_empty() || !settings.secret.0.is_empty() || !settings.secret_file.is_empty() {
            return false;
        }
        let no_place = [NotFound, NotADirectory, PermissionDenied, ReadOnlyFilesystem, StorageFull, QuotaExceeded];
        let Some(path) = default_file() else { return true };
        // A file of the user's is a secret, even if this rank could not read it or lost the race to make it.
        let is_there = || path.metadata().is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw());
        read_or_create(&path).is_err_and(|error| no_place.contains(&error.kind())) && !is_there()
    }

    /// Fails if the secret stands for the user id, and the other end of `socket` is another user.
    pub fn check_user(&self, socket: &Socket) -> Result<()> {
        if !matches!(self.source, Source::User) {
            return Ok(());
        }
        let theirs = socket.peer_credentials().map_err(Error::system("learn the peer's user id"))?.uid;
        let problem = if theirs != rustix::process::geteuid().as_raw() {
            format!("the peer is another user, with id {theirs}")
        } else if may_be_unmapped(theirs) {
            format!("in this user namespace, the id {theirs} may be any user's")
        } else {
            return Ok(());
        };
        let remedy = "with no home directory only one user's processes can meet, unless all have the same GDRT_SECRET";
        Err(Error::new(ErrorKind::Authentication, format_args!("{problem}; {remedy}")))
    }

    /// The secret for `listen` and `connect`.
    pub fn shared(settings: &Settings) -> Result<Self> {
        if !settings.secret.0.is_empty() {
            return Ok(Self::new(settings.secret.0.as_bytes(), Source::Variable));
        }
        let path = match (&*settings.secret_file, default_file()) {
            ("", Some(path)) => path,
            ("", None) => return Err(Error::new(ErrorKind::Config, "there is no home directory; set GDRT_SECRET")),
            (named, _) => named.into(),
        };
        let material = read_or_create(&path).map_err(|error| {
            let error = with_remedy(&error);
            let text = format!("cannot use the secret file {path:?}: {error}; or set GDRT_SECRET or GDRT_SECRET_FILE");
            Error::new(ErrorKind::Config, text)
        })?;
        Ok(Self::new(material.trim_ascii(), Source::File(path)))
    }
}

fn default_file() -> Option<PathBuf> {
    std::env::home_dir().map(|home| home.join(".gdr-transport/secret"))
}

/// Whether `uid` is what the kernel shows for every user that this process's user namespace has no id for.
fn may_be_unmapped(uid: u32) -> bool {
    let overflow = fs::read_to_string("/proc/sys/kernel/overflowuid").ok().and_then(|it| it.trim().parse().ok());
    let maps_all = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    uid == overflow.unwrap_or(65534) && !fs::read_to_string("/proc/self/uid_map").is_ok_and(maps_all)
}

fn read_or_create(path: &Path) -> io::Result<Vec<u8>> {
    // Non-blocking, so that a FIFO in its place is an error and not a hang.
    let open = || OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = match open() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => create(path).and_then(|()| open())?,
        other => other?,
    };
    check_private(&file)?;
    let mut material = Vec::new();
    file.take(MAX_FILE_LEN + 1).read_to_end(&mut material)?;
    if material.trim_ascii().is_empty() || material.len() as u64 > MAX_FILE_LEN {
        let problem = format!("it is empty or over {MAX_FILE_LEN} bytes; delete it to have a new one made");
        return Err(io::Error::other(problem));
    }
    Ok(material)
}

fn check_private(file: &File) -> io::Result<()> {
    let metadata = file.metadata()?;
    let problem = match metadata.mode() & 0o777 {
        _ if !metadata.is_file() => "it is not a regular file".into(),
        _ if metadata.uid() != rustix::process::geteuid().as_raw() => "it belongs to another user".into(),
        mode if mode & 0o077 != 0 => format!("its mode is {mode:04o} and must be 0600; run \"chmod 600\" on it"),
        _ => return Ok(()),
    };
    Err(io::Error::other(problem))
}

/// Makes the secret file. Ranks on many hosts may do so at once in a shared home directory. Each links a finished file
/// into place, which is atomic on NFS too, and all but the first lose.
fn create(path: &Path) -> io::Result<()> {
    if let Some(folder) = path.parent().filter(|folder| !folder.as_os_str().is_empty()) {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    let line = hex(&random::<32>()?) + "\n";
    check_file_size(line.len())?;
    let draft = path.with_extension(hex(&random::<8>()?));
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
    let linked =
        file.write_all(line.as_bytes()).and_then(|()| file.sync_all()).and_then(|()| fs::hard_link(&draft, path));
    _ = fs::remove_file(&draft);
    linked.or_else(|error| if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}
