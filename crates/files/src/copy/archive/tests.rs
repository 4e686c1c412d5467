//! What a caller's hooks and control see of an extraction. Formats are tested in `tests/archives`.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tempfile::TempDir;

use crate::copy::{self, Control, Hooks, Options, Report, Source};
use sstage_base::message::{Problem, Result};

const MEMBER_BYTES: u64 = 64 << 10;

/// A directory with the archive `a.tgz`, which holds ten files of zeros.
fn packed() -> (TempDir, Source) {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("a.tgz");
    let gzip =
        flate2::write::GzEncoder::new(File::create(&path).unwrap(), flate2::Compression::fast());
    let mut archive = tar::Builder::new(gzip);
    for number in 0..10 {
        let mut header = tar::Header::new_gnu();
        header.set_size(MEMBER_BYTES);
        header.set_mode(0o644);
        let zeros = vec![0; MEMBER_BYTES as usize];
        archive.append_data(&mut header, number.to_string(), &zeros[..]).unwrap();
    }
    archive.into_inner().unwrap().finish().unwrap();
    (dir, Source { path, glob: false, extract: true })
}

fn extract(dir: &TempDir, source: &Source, control: &Control, hooks: &dyn Hooks) -> Result<Report> {
    let parent = File::open(dir).unwrap();
    copy::run(source, parent.as_fd(), "out".as_ref(), &Options::default(), control, hooks)
}

struct Admit<F>(F);

impl<F: Fn(u64, u64) -> Result<()> + Sync> Hooks for Admit<F> {
    fn admit(&self, disk_bytes: u64, inodes: u64) -> Result<()> {
        self.0(disk_bytes, inodes)
    }
}

#[test]
fn nothing_is_unpacked_past_the_limits() {
    for (most_bytes, most_inodes) in [(4 * MEMBER_BYTES, u64::MAX), (u64::MAX, 4)] {
        let (dir, source) = packed();
        let (bytes, inodes) = (AtomicU64::new(0), AtomicU64::new(0));
        let limits = Admit(|more_bytes, more_inodes| {
            let fits = bytes.fetch_add(more_bytes, Relaxed) + more_bytes <= most_bytes
                && inodes.fetch_add(more_inodes, Relaxed) + more_inodes <= most_inodes;
            if fits { Ok(()) } else { Err(Problem::new("over the limit")) }
        });
        let problem = extract(&dir, &source, &Control::default(), &limits).unwrap_err();
        assert!(problem.cause.ends_with("a.tgz: over the limit"), "{problem}");
        assert!(fs::read_dir(dir.path().join("out")).unwrap().count() <= 3);
    }
}

/// Unpacks `bytes` as `name` within `room`, with nested archives, and says how much was admitted.
fn unpack_within(room: u64, name: &str, bytes: &[u8]) -> Result<u64> {
    let dir = tempfile::tempdir().unwrap();
    let source = Source { path: dir.path().join(name), glob: false, extract: true };
    fs::write(&source.path, bytes).unwrap();
    let admitted = AtomicU64::new(0);
    let limit = Admit(|more, _| match admitted.fetch_add(more, Relaxed) + more <= room {
        true => Ok(()),
        false => Err(Problem::new("over the limit")),
    });
    let (parent, options) =
        (File::open(&dir).unwrap(), Options { nested: true, ..Options::default() });
    copy::run(&source, parent.as_fd(), "out".as_ref(), &options, &Control::default(), &limit)?;
    Ok(admitted.into_inner())
}

fn tar_of(members: &[(String, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in members {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, *content).unwrap();
    }
    archive.into_inner().unwrap()
}

fn zip_of(content: &[u8]) -> Vec<u8> {
    let mut archive = rawzip::ZipArchiveWriter::new(Vec::new());
    let (mut entry, config) = archive.new_file("file").start().unwrap();
    let mut data = config.wrap(&mut entry);
    data.write_all(content).unwrap();
    let (_, descriptor) = data.finish().unwrap();
    entry.finish(descriptor).unwrap();
    archive.finish().unwrap()
}

#[test]
fn a_lone_file_and_nested_archives_keep_to_the_limits_too() {
    let zeros = vec![0; 4 << 20];
    let compressed = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    let inner = compressed(&tar_of(&[("file".into(), &zeros)]));
    for (name, bytes) in [
        ("a.zst", compressed(&zeros)),
        ("a.tar", tar_of(&[("b.tar.zst".into(), &inner)])),
        ("a.tar", tar_of(&[("b.zip".into(), &zip_of(&zeros))])),
    ] {
        let problem = unpack_within(3 << 20, name, &bytes).unwrap_err();
        assert!(problem.cause.ends_with("over the limit"), "{problem}");
        assert!(unpack_within(9 << 20, name, &bytes).unwrap() >= 4 << 20);
    }
}

#[test]
fn the_room_of_a_nested_zip_is_counted_while_it_is_read_and_then_used_again() {
    let zip = zip_of(&vec![0; MEMBER_BYTES as usize]);
    let members: Vec<_> = (0..10).map(|number| (format!("{number}.zip"), &zip[..])).collect();
    let admitted = unpack_within(u64::MAX, "a.tar", &tar_of(&members)).unwrap();
    assert_eq!(admitted / MEMBER_BYTES, 11);
}

#[test]
fn progress_reaches_the_survey_and_the_report_counts_members() {
    let ((dir, source), control) = (packed(), Control::default());
    control.set_max_requests(1);
    let totals = copy::survey(&source, &Options::default(), &control, &|_| Ok(())).unwrap();
    let report = extract(&dir, &source, &control, &()).unwrap();
    let progress = control.progress();
    assert_eq!((progress.files, progress.bytes), (totals.files, totals.bytes));
    assert_eq!((report.files, report.bytes), (10, 10 * MEMBER_BYTES));
}

#[test]
fn a_name_that_is_taken_is_not_replaced() {
    let (dir, source) = packed();
    fs::create_dir(dir.path().join("out")).unwrap();
    fs::write(dir.path().join("out/7"), "staged before").unwrap();
    let problem = extract(&dir, &source, &Control::default(), &()).unwrap_err();
    assert!(problem.is(nix::errno::Errno::EEXIST), "{problem}");
    assert_eq!(fs::read_to_string(dir.path().join("out/7")).unwrap(), "staged before");
}

#[test]
fn an_archive_that_changes_meanwhile_is_an_error() {
    let (dir, source) = packed();
    let writer = File::options().append(true).open(&source.path).unwrap();
    let grow = Admit(|_, _| {
        (&writer).write_all(&[0]).unwrap();
        Ok(())
    });
    let problem = extract(&dir, &source, &Control::default(), &grow).unwrap_err();
    assert!(problem.cause.contains("changed while it was read"), "{problem}");
}
