//! Reading settings.

use gdr_transport::{Context, ErrorKind, Method};

use crate::harness::{Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(values_are_read_as_people_type_them).ranks(1),
        Scenario::new(a_bad_value_is_an_error_that_names_the_setting).ranks(1),
        Scenario::new(a_bare_number_in_doubt_is_refused_with_the_likely_spelling).ranks(1),
        Scenario::new(a_bare_number_that_is_not_in_doubt_is_taken).ranks(1),
        Scenario::new(a_bad_variable_is_an_error_that_names_it).ranks(1).env("GDRT_CHUNK_SIZE", "plenty"),
        Scenario::new(an_unknown_variable_is_a_warning_with_the_nearest_name).ranks(1).env("GDRT_EAGER_LIMT", "1k"),
        Scenario::new(a_variable_takes_effect_unless_the_builder_overrides_it).env("GDRT_EAGER_LIMIT", " 1 KiB "),
    ]
}

fn value_in_force(settings: Settings, name: &str) -> String {
    context_with(settings).settings().iter().find(|it| it.name() == name).unwrap().value().to_owned()
}

fn values_are_read_as_people_type_them(_: &Rank) {
    let spellings: [(&str, &[&str]); 5] = [
        ("GDRT_EAGER_LIMIT", &["65536", "64k", "64 KiB", " 64KB ", "'64K'", "0.0625m"]),
        ("GDRT_CLOSE_TIMEOUT", &["120", "120s", "2 min", "120000 MS"]),
        ("GDRT_PULL_ONLY", &["on", "ON", " Yes", "true", "1"]),
        ("GDRT_PATHS", &["cuda-ipc,host", "HOST, CUDA_IPC", "\"host,cuda-ipc,\""]),
        ("GDRT_IPC_CACHE", &["7", " 7 "]),
    ];
    for (name, values) in spellings {
        let (default, plain) = (value_in_force(&[], name), value_in_force(&[(name, values[0])], name));
        assert_ne!(plain, default, "{name}");
        assert_eq!(value_in_force(&[(name, "")], name), default, "an empty {name}");
        for value in values.iter().copied().chain([plain.as_str()]) {
            assert_eq!(value_in_force(&[(name, value)], name), plain, "{name}={value}");
        }
    }
}

fn a_bad_value_is_an_error_that_names_the_setting(_: &Rank) {
    let bad = [
        ("GDRT_PATHS", "staged,teleport"),
        ("GDRT_LINKS", "pigeon"),
        ("GDRT_EAGER_LIMIT", "-1"),
        ("GDRT_EAGER_LIMIT", "257 KiB"),
        ("GDRT_EAGER_CREDIT", "99999999999999999999 GiB"),
        ("GDRT_STAGING_SIZE", "4 KiB"),
        ("GDRT_CHUNK_SIZE", "0"),
        ("GDRT_DEVICE_RING_SIZE", "12 parsecs"),
        ("GDRT_CLOSE_TIMEOUT", "NaN"),
        ("GDRT_CONNECT_TIMEOUT", "1e300"),
        ("GDRT_STAGING_RATE", "0"),
        ("GDRT_PULL_ONLY", "maybe"),
    ];
    for (name, value) in bad {
        assert_mentions(fails_with(ErrorKind::Config, Context::builder().set(name, value).build()), &[name, value]);
    }
    let unknown = fails_with(ErrorKind::Config, Context::builder().set("GDRT_PATH", "host").build());
    assert_mentions(unknown, &["GDRT_PATHS"]);
}

fn a_bare_number_in_doubt_is_refused_with_the_likely_spelling(_: &Rank) {
    let assert_refused = |name: &str, bare: &str, meant: &str| {
        let refusal = fails_with(ErrorKind::Config, Context::builder().set(name, bare).build());
        assert_mentions(refusal, &[name, &format!("did you mean {meant}?")]);
        context_with(&[(name, meant)]);
    };
    // Going by the defaults covers a setting that is added later too.
    for setting in Context::new().unwrap().settings() {
        if let Some((number, unit)) = setting.value().split_once(' ')
            && setting.is_default()
            && !setting.name().ends_with("_TIMEOUT")
            && setting.name() != "GDRT_SPIN_TIME"
        {
            assert_refused(setting.name(), number, &format!("{number}{unit}"));
        }
    }
    assert_refused("GDRT_SPIN_TIME", " '1_000' ", "1000us");
    assert_refused("GDRT_CLOSE_TIMEOUT", "5000", "5000ms");
    assert_refused("GDRT_PEER_TIMEOUT", "30000", "30000ms");
    assert_refused("GDRT_CONNECT_TIMEOUT", "1500", "1500ms");
    assert_refused("GDRT_CONNECT_TIMEOUT", "120000", "120000ms");
    assert_refused("GDRT_SPIN_TIME", "0.5", "500us");
    assert_refused("GDRT_SPIN_TIME", "500", "500us");
    assert_refused("GDRT_RESIDENT_TIME", "0.04", "40us");
    assert_refused("GDRT_STAGING_RATE", "25000", "25000MiB");
    assert_refused("GDRT_CHUNK_SIZE", "512", "512KiB");
    assert_refused("GDRT_LANDING_LIMIT", "4096", "4096MiB");
}

fn a_bare_number_that_is_not_in_doubt_is_taken(_: &Rank) {
    let taken = [
        ("GDRT_SPIN_TIME", "0", "0"),
        ("GDRT_SPIN_TIME", "0.0002", "200 us"),
        ("GDRT_PEER_TIMEOUT", "500", "500 s"),
        ("GDRT_PEER_TIMEOUT", "3600", "3600 s"),
        ("GDRT_CLOSE_TIMEOUT", "86400", "86400 s"),
        ("GDRT_CLOSE_TIMEOUT", "5000s", "5000 s"),
        ("GDRT_EAGER_LIMIT", "0", "0"),
        ("GDRT_EAGER_LIMIT", "1000", "1000"),
        ("GDRT_EAGER_LIMIT", "64B", "64 B"),
        ("GDRT_CHUNK_SIZE", "4096", "4 KiB"),
        ("GDRT_STAGING_RATE", "25000000000", "25000000000"),
    ];
    for (name, given, shown) in taken {
        assert_eq!(value_in_force(&[(name, given)], name), shown, "{name}={given}");
        assert_eq!(value_in_force(&[(name, shown)], name), shown, "what {name} shows must be valid");
    }
}

fn a_bad_variable_is_an_error_that_names_it(_: &Rank) {
    assert_mentions(fails_with(ErrorKind::Config, Context::new()), &["GDRT_CHUNK_SIZE", "plenty"]);
}

fn an_unknown_variable_is_a_warning_with_the_nearest_name(rank: &Rank) {
    Context::new().unwrap();
    assert_mentions(rank.output(), &["GDRT_EAGER_LIMT", "GDRT_EAGER_LIMIT"]);
}

fn a_variable_takes_effect_unless_the_builder_overrides_it(rank: &Rank) {
    for (settings, limit) in [(&[][..], KIB), (&[("GDRT_EAGER_LIMIT", "256k")], 256 * KIB)] {
        let pair = Pair::with(rank, settings);
        let block = pair.alloc(Mem::Pageable, limit + 1);
        assert_eq!(pair.deliver(&block, 0, limit).method(), Method::Eager);
        assert_ne!(pair.deliver(&block, 0, limit + 1).method(), Method::Eager);
    }
}
