//! Two assemblies in one process stand for two nodes.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use super::*;
use crate::copy::Source;

fn sh(dir: &Path, script: &str) -> String {
    let ran = Command::new("sh").args(["-ec", script]).current_dir(dir).output().unwrap();
    assert!(ran.status.success(), "{script}: {ran:?}");
    String::from_utf8(ran.stdout).unwrap()
}

fn listing_of(source: &Path) -> Arc<Listing> {
    let (source, file) = (Source::plain(source), tempfile::tempfile().unwrap());
    list(&source, &Options::default(), &Control::default(), file, &|_| Ok(())).unwrap().0.into()
}

fn assembled(
    listing: &Arc<Listing>,
    dest: &Path,
    fill: impl FnOnce(&Assembly) -> Result<()>,
) -> Result<Assembled> {
    let (parent, pieces) =
        (File::open(dest.parent().unwrap()).unwrap(), Pieces::cut(listing, 0, 2)?);
    let place = (parent.as_fd(), dest.file_name().unwrap());
    assemble(
        (listing.clone(), pieces),
        place,
        false,
        &Options::default(),
        &Control::default(),
        &(),
        fill,
    )
}

/// `first` reads the source, with `meanwhile` run after its first half, and `second` takes all from it.
fn copy_twice(dir: &Path, listing: &Arc<Listing>, meanwhile: &str) -> [Assembled; 2] {
    let mut kept = None;
    let first = assembled(listing, &dir.join("first"), |first| {
        let count = first.stock.pieces.count();
        for piece in (0..count).rev() {
            if piece == count / 2 {
                sh(dir, meanwhile);
            }
            first.read(piece, |_: &Vec<u8>| {})?;
        }
        kept = Some(first.stock.clone());
        (0..listing.pages()).try_for_each(|page| first.read_changes(page))
    });
    let (first, stock) = (first.unwrap(), kept.unwrap());
    let second = assembled(listing, &dir.join("second"), |second| {
        for piece in 0..stock.pieces.count() {
            let bytes = stock.piece(piece)?;
            assert!(
                !second.take(piece, &bytes[1..])?
                    && !second.take(piece, &[&bytes[..], b"x"].concat())?
            );
            assert!(second.take(piece, &bytes)?);
        }
        for page in 0..listing.pages() {
            assert!(second.take_changes(page, &stock.changes(page), |number, offset| {
                stock.file(number, offset).ok()
            })?);
        }
        Ok(())
    });
    [first, second.unwrap()]
}

#[track_caller]
fn assert_same(dir: &Path, shown: &str) {
    let describe = |top| sh(&dir.join(top), &format!("find . -printf '{shown}\\n' | sort"));
    for copy in ["first", "second"] {
        sh(dir, &format!("diff -r --no-dereference source {copy}"));
        assert_eq!(describe("source"), describe(copy));
    }
}

#[test]
fn a_tree_arrives_with_its_modes_times_links_and_holes() {
    let dir = tempfile::tempdir().unwrap();
    sh(
        dir.path(),
        "mkdir -p source/a/b source/empty source/many; cd source; : >none; echo x >a/b/c; ln a/b/c hard
         head -c 3500000 /dev/urandom >big; chmod 444 big; ln -s a/b link; printf y >\"$(printf 'odd\\n\\377')\"
         truncate -s 9M holes; echo end >>holes; for n in $(seq 700); do echo $n >many/$n; done; chmod 555 a/b
         mv odd* many/odd; chmod 664 holes many/*",
    );
    let [first, second] = copy_twice(dir.path(), &listing_of(&dir.path().join("source")), "true");
    assert_same(dir.path(), "%p %y %m %n %T@ %l");
    assert_eq!((first.files, first.version, first.has_changed), (706, second.version, false));
    assert_eq!((second.from_source, first.from_others), (0, 0));
    assert!(second.from_others < 5 << 20, "holes travelled");
    sh(dir.path(), "test $(du -k second/holes | cut -f1) -lt 100; chmod -R u+w .");
}

#[test]
fn files_that_change_after_the_listing_arrive_in_one_version() {
    let dir = tempfile::tempdir().unwrap();
    sh(
        dir.path(),
        "mkdir source; cd source; echo 1 | tee grows goes stays; head -c 9M /dev/urandom >middle",
    );
    let listing = listing_of(&dir.path().join("source"));
    sh(dir.path(), "echo 2 >>source/grows; rm source/goes");
    let rewrite = "dd if=/dev/urandom of=source/middle bs=1M count=9 conv=notrunc";
    let [first, second] = copy_twice(dir.path(), &listing, rewrite);
    assert_same(dir.path(), "%p %s");
    assert_eq!((first.files, first.version, first.has_changed), (3, second.version, true));
}

#[test]
fn a_forged_listing_leads_no_write_outside() {
    let dir = tempfile::tempdir().unwrap();
    sh(dir.path(), "mkdir source outside; echo x >source/file; echo secret >outside/secret");
    let honest = listing_of(&dir.path().join("source")).page(0).unwrap();
    let outside = dir.path().join("outside");
    let forged = |path: &str, kind| Entry { path: path.into(), kind, ..honest[1].clone() };
    let link = forged("link", EntryKind::Link(outside.clone().into()));
    for (number, entries) in [
        vec![forged("../outside/new", EntryKind::File)],
        vec![forged(outside.join("new").to_str().unwrap(), EntryKind::File)],
        vec![forged("name", EntryKind::HardLink("../outside/secret".into()))],
        vec![link.clone(), forged("link/new", EntryKind::File)],
        vec![link.clone(), forged("link/new", EntryKind::Link("x".into()))],
        vec![link.clone(), forged("name", EntryKind::HardLink("link/secret".into()))],
        vec![link.clone(), Entry { path: "link".into(), ..honest[0].clone() }],
    ]
    .into_iter()
    .enumerate()
    {
        let mut listing = Listing::new(tempfile::tempfile().unwrap());
        listing.add_entries(&[&honest[..1], &entries].concat()).unwrap();
        let copied = assembled(&listing.into(), &dir.path().join(number.to_string()), |assembly| {
            (0..assembly.stock.pieces.count())
                .try_for_each(|piece| assembly.read(piece, |_: &Vec<u8>| {}))
        });
        assert!(copied.is_err(), "{entries:?}");
        assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
        sh(&outside, "test $(stat -c %h secret) = 1");
    }
}

#[test]
fn a_source_that_is_moved_or_swapped_does_not_count_as_emptied() {
    for change in
        ["mv source old", "mv source/deep old", "mv source old; cp -r old source; rm source/deep/b"]
    {
        let dir = tempfile::tempdir().unwrap();
        sh(dir.path(), "mkdir -p source/deep; echo 1 | tee source/deep/a source/deep/b");
        let listing = listing_of(&dir.path().join("source"));
        sh(dir.path(), change);
        let copied = assembled(&listing, &dir.path().join("copy"), |assembly| {
            assembly.read(0, |_: &Vec<u8>| {}).and_then(|()| assembly.read_changes(0))
        });
        assert!(copied.is_err_and(|problem| problem.cause.contains("was moved")), "{change}");
    }
}
