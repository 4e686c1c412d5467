//! What `fuzz/` calls: each parser of ours, and what must hold of its answer to any bytes.

mod archive;

use std::ffi::OsStr;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

pub use archive::archive;
use sstage_base::message::Problem;
use sstage_base::ranges::Ranges;
use sstage_base::stored::Format;
use sstage_base::url::{Url, without_secrets};
use sstage_base::{JobId, wildcards};
use sstage_prune::name;
use sstage_site::config::Config;
use sstage_site::container::{Calls, apptainer, mounts};
use sstage_site::request::{Fields, JobNames, JobOption, Place, Request};
use sstage_site::submission::{Client, Submission};
use sstage_site::volume::MountTable;

/// A line is one option: its first byte says which, and the rest is the value.
pub fn options(input: &[u8]) {
    let option = |which: u8| JobOption::ALL[usize::from(which) % JobOption::ALL.len()];
    // No command line holds a NUL.
    let given: Vec<_> = (input.split(|byte| b"\n\0".contains(byte)))
        .filter_map(<[u8]>::split_first)
        .map(|(&which, value)| (option(which), OsStr::from_bytes(value).into()))
        .collect();
    let place = Place { work_dir: "/pfs/100%j".into(), home: Some("/home/alice".into()) };
    Request::from_options(&given, &place).map_or_else(is_harmless, is_sound);
}

pub fn request(input: &[u8]) {
    Request::receive(input).map_or_else(is_harmless, is_sound);
}

/// It reaches a node unchanged, and stays inside scratch whatever the job is called.
fn is_sound(mut request: Request) {
    // A URL's query may be a signature, so it travels apart.
    request.queries.clear();
    assert_eq!(Request::receive(request.encode().as_bytes()).as_ref(), Ok(&request));
    for name in ["train", "..", "/", ""] {
        let own = JobNames { name: name.into(), array_job: Some(JobId(7)), array_task: Some(0) };
        let names = request.names.clone().or(Some(own));
        let fields = Fields { job: JobId(7), user: "alice".into(), node: "n1".into(), names };
        for item in request.items(&fields).unwrap_or_default() {
            assert!(is_whole(Path::new(&*item.source)) && only_descends(&item.dest));
        }
        for output in request.outputs(&fields, true).unwrap_or_default() {
            assert!(is_whole(&output.dest) && only_descends(&output.source));
        }
    }
}

pub fn mount_list(input: &[u8]) {
    for entry in mounts::parse(input) {
        let bind = entry.and_then(|entry| {
            assert!(entry.target.strip_prefix("/").is_ok_and(only_descends));
            Ok((apptainer::bind(&entry, "/pfs".as_ref())?, entry.is_read_only()))
        });
        bind.map_or_else(is_harmless, |(bind, is_read_only)| {
            let again = mounts::MountEntry::parse(bind.as_bytes()).expect("a bind is a mount");
            assert_eq!(again.is_read_only(), is_read_only);
        });
    }
}

pub fn mount_table(input: &[u8]) {
    let table = MountTable::parse(input);
    for mount in table.iter() {
        let path = mount.point.join("file");
        assert!(table.holding(&path).is_none_or(|top| path.starts_with(&top.point)));
    }
    assert!(table.visible().count() <= table.iter().count());
}

/// All the checks, on a batch script. They look paths up, and run and write nothing.
pub fn script(input: &[u8]) {
    const SITE: &str = r#"volume = [{ path = "/datasets", kind = "dataset" }]"#;
    const MOUNTS: &[u8] = b"1 0 0:1 / / rw - ext4 disk rw\n2 1 0:2 / /datasets ro - nfs4 host rw";
    Calls::find(&[], &String::from_utf8_lossy(input));
    let text = [b"#!/bin/bash\n", input].concat();
    let file = sstage_sys::command::memory_file_with(&text).expect("a file in memory");
    let arguments = vec![format!("/proc/self/fd/{}", file.as_raw_fd()).into(), "argument".into()];
    let submission = Submission {
        dir: "/pfs".into(),
        environment: [("HOME".into(), "/pfs".into())].into(),
        ..Submission::here(Client::Sbatch, arguments)
    };
    let config = Config::parse(SITE, "site".as_ref()).expect("a good config");
    sstage_check::read_options(submission).map_or_else(is_harmless, |components| {
        for component in components {
            let mounts = MountTable::parse(MOUNTS);
            sstage_check::check(&component, &config, mounts, &mut |said| {
                said.finding().into_iter().for_each(|found| is_harmless(found.problem))
            });
        }
    });
}

/// A name, or `PATTERN/NAME`.
pub fn checkpoint_name(input: &[u8]) {
    let mut parts = input.rsplitn(2, |&byte| byte == b'/');
    let entry = parts.next().unwrap_or_default();
    let pattern = parts
        .next()
        .map(|text| String::from_utf8_lossy(text).parse::<sstage_site::config::SavePattern>());
    let patterns = Vec::from_iter(pattern.and_then(|pattern| pattern.map_err(is_harmless).ok()));
    for is_directory in [false, true] {
        let save = |patterns| name::parse(entry, is_directory, patterns).map(|name| name.save);
        let (known, any) = (save(&[]), save(&patterns));
        assert!(known.is_none() || known == any, "a pattern overrode a layout");
        assert!(any.is_none_or(|save| !save.is_empty() && !entry.starts_with(b".sstage")));
    }
    name::is_special(entry);
    assert!(name::scores(entry).iter().all(|(_, score)| !score.is_nan()));
}

pub fn config(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    Config::parse(text, "site".as_ref()).map_or_else(is_harmless, |config| {
        assert!(config.scratch.of_job(7).is_absolute());
        for volume in &config.volumes {
            let found = config.volume_of(&volume.path().join("file"), &MountTable::parse(b""));
            assert!(found.is_some() && volume.path().is_absolute());
        }
    });
}

pub fn url(input: &[u8]) {
    without_secrets(&String::from_utf8_lossy(input));
    Url::of(OsStr::from_bytes(input)).map_or_else(is_harmless, |url| {
        let Some(url) = url else { return };
        // A node gets it as text, and its query apart from that.
        let again = Url::of(url.to_string()).expect("a URL's text is one").expect("and no path");
        assert_eq!((&again.root, &again.key, again.query), (&url.root, &url.key, None));
        let is_one_name = |name: String| Path::new(&name).file_name() == Some(name.as_ref());
        assert!(url.last_name().is_none_or(is_one_name));
    });
}

/// A pattern, and on further lines paths to try it on.
pub fn pattern(input: &[u8]) {
    let mut lines = input.split(|&byte| byte == b'\n').map(OsStr::from_bytes);
    let pattern = lines.next().unwrap_or_default();
    let found =
        wildcards::matcher(pattern).and_then(|glob| Ok((glob, Ranges::of(pattern.as_ref())?)));
    found.map_or_else(is_harmless, |(glob, ranges)| {
        let Some(mut ranges) = ranges else { return };
        for path in lines.filter(|path| glob.is_match(path)) {
            ranges.see(path.as_ref());
        }
        if let Some(name) = ranges.plain_names().first().cloned() {
            assert!(ranges.see(name.as_ref()));
        }
        ranges.require_all().unwrap_or_else(is_harmless);
    });
}

/// It means the same in every working directory.
fn is_whole(path: &Path) -> bool {
    path.is_absolute() || sstage_base::url::is_url(path)
}

fn only_descends(path: &Path) -> bool {
    path.components().all(|component| matches!(component, Component::Normal(_)))
}

/// What the user typed can neither add a line to the message nor drive a terminal.
fn is_harmless(problem: Problem) {
    let message = problem.as_error();
    assert_eq!(message.lines().count(), 1 + usize::from(problem.hint.is_some()), "{message:?}");
    assert!(!message.contains(|c: char| c.is_control() && c != '\n'), "{message:?}");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_seed_passes() {
        type Target = fn(&[u8]);
        let targets: [(&str, Target); 10] = [
            ("options", options),
            ("request", request),
            ("mount_list", mount_list),
            ("mount_table", mount_table),
            ("script", script),
            ("checkpoint_name", checkpoint_name),
            ("config", config),
            ("url", url),
            ("pattern", pattern),
            ("archive", archive),
        ];
        let seeds = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds");
        for (name, target) in targets {
            for seed in seeds.join(name).read_dir().unwrap() {
                target(&std::fs::read(seed.unwrap().path()).unwrap());
            }
        }
    }
}
