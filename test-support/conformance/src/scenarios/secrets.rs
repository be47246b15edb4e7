//! Who may connect.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gdr_transport::{Context, Error, ErrorKind};

use super::connecting::greet;
use crate::harness::{Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(a_wrong_secret_is_refused_with_its_source),
        Scenario::new(another_job_is_refused),
        Scenario::new(a_given_secret_needs_no_file).env("GDRT_SECRET", "open sesame"),
        Scenario::new(an_address_carries_its_own_secret).env_each("GDRT_SECRET", &["one", "another"]),
        Scenario::new(ranks_that_start_together_share_one_private_secret_file).ranks(6),
        Scenario::new(a_secret_file_that_others_can_read_is_refused).ranks(1),
    ]
}

fn default_file(rank: &Rank) -> PathBuf {
    rank.home().join(".gdr-transport/secret")
}

fn mode(file: &Path) -> u32 {
    fs::metadata(file).unwrap().permissions().mode() & 0o777
}

/// Rank 0 listens with `right`. Rank 1 tries each of `wrong`, checks its error, and then gets in with `right`.
fn refuse_then_admit(rank: &Rank, right: Settings, wrong: &[Settings], check: impl Fn(usize, Error)) {
    if rank.leads() {
        let listener = context_with(right).listen(&rank.any_port()).unwrap();
        rank.tell(1, listener.local_addr());
        greet(rank, &listener.accept().unwrap());
        fails_with(ErrorKind::Timeout, listener.accept_timeout(MOMENT));
    } else {
        let port: String = rank.hear(0);
        for (index, settings) in wrong.iter().enumerate() {
            check(index, fails_with(ErrorKind::Authentication, context_with(settings).connect(&port)));
        }
        greet(rank, &context_with(right).connect(&port).unwrap());
    }
}

fn a_wrong_secret_is_refused_with_its_source(rank: &Rank) {
    let (default_file, named_file) = (default_file(rank), rank.home().join("elsewhere"));
    let sources = ["GDRT_SECRET", default_file.to_str().unwrap(), named_file.to_str().unwrap()];
    let wrong: [Settings; 3] = [&[("GDRT_SECRET", "open barley")], &[], &[("GDRT_SECRET_FILE", sources[2])]];
    refuse_then_admit(rank, &[("GDRT_SECRET", "open sesame")], &wrong, |index, error| {
        assert_mentions(&error, &[sources[index]]);
        assert!(!error.to_string().contains("barley"), "{error} shows the secret");
    });
}

fn another_job_is_refused(rank: &Rank) {
    refuse_then_admit(rank, &[("GDRT_JOB", "monday")], &[&[("GDRT_JOB", "tuesday")], &[]], |_, error| {
        assert_mentions(error, &["GDRT_JOB"]);
    });
}

fn a_given_secret_needs_no_file(rank: &Rank) {
    let context = Context::new().unwrap();
    greet(rank, &connect_by_port(rank, &context));
    assert!(!default_file(rank).exists());
    let shown = format!("{context:?} {:?} {:?}", context.settings(), Context::builder().set("GDRT_SECRET", "sesame"));
    assert!(!shown.contains("sesame"), "{shown} shows the secret");
}

fn an_address_carries_its_own_secret(rank: &Rank) {
    Pair::new(rank).assert_alive();
}

fn ranks_that_start_together_share_one_private_secret_file(rank: &Rank) {
    // With no bits masked, the mode is the library's own choice.
    rustix::process::umask(rustix::fs::Mode::empty());
    rank.barrier();
    let context = Context::new().unwrap();
    let listener = context.listen(&rank.any_port()).unwrap();
    let ports = rank.gather(listener.local_addr().to_string());
    let next = context.connect(&ports[(rank.index + 1) % rank.count()]).unwrap();
    let send = next.options().send_owned([rank.index]);
    let mut inbox = [usize::MAX];
    listener.accept().unwrap().recv(&mut inbox).unwrap();
    assert_eq!((inbox[0] + 1) % rank.count(), rank.index);
    finish(send).unwrap();
    rank.barrier();

    let file = default_file(rank);
    let folder = file.parent().unwrap();
    assert_eq!((mode(&file), mode(folder) & 0o022), (0o600, 0));
    assert_eq!(fs::read_dir(folder).unwrap().count(), 1, "a temporary file was left");
}

fn a_secret_file_that_others_can_read_is_refused(rank: &Rank) {
    let listen = || Context::new().and_then(|context| context.listen(&rank.any_port()));
    listen().unwrap();
    let file = default_file(rank);
    let secret = fs::read(&file).unwrap();
    for mode in [0o644, 0o640, 0o602] {
        fs::set_permissions(&file, Permissions::from_mode(mode)).unwrap();
        assert_mentions(listen().unwrap_err(), &[file.to_str().unwrap(), "600"]);
    }
    fs::set_permissions(&file, Permissions::from_mode(0o600)).unwrap();
    listen().unwrap();
    assert_eq!(fs::read(&file).unwrap(), secret);
}
