//! The count is shared by the whole process, so this test has a binary to itself.

use std::fs::File;
use std::os::fd::AsFd;

use sstage_files::copy::{self, Control, Options, Source};
use sstage_files::{remove, walk};

#[test]
fn copying_and_removing_count_as_movement() {
    let top = tempfile::tempdir().unwrap();
    let (dir, source) = (File::open(top.path()).unwrap(), top.path().join("a"));
    std::fs::create_dir(&source).unwrap();
    (0..20).for_each(|n| std::fs::write(source.join(n.to_string()), "x").unwrap());
    assert_eq!(walk::steps(), 0);

    let (options, control) = (Options::default(), Control::default());
    copy::run(&Source::plain(source), dir.as_fd(), "b".as_ref(), &options, &control, &()).unwrap();
    let copied = walk::steps();
    remove::tree(dir.as_fd(), "b".as_ref()).unwrap();
    assert!(copied > 0 && walk::steps() > copied);

    let at_rest = walk::steps();
    assert_eq!(walk::steps(), at_rest);
    assert!(walk::while_flushing(walk::steps) > at_rest);
}
