//! No archive changes anything outside its destination.

use std::fs;
use std::io::Write;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tar::{EntryType, Header};

use crate::Workspace;

/// Deep enough that no run of `..` in a generated name leaves the workspace.
const HOME: &str = "1/2/3/4/5/6/7/8/9/10/11/12/13/14/15/16/17/18/19/20";

#[derive(Clone, Debug)]
struct Member {
    kind: EntryType,
    name: String,
    link: String,
}

/// `@` stands for the absolute path of the directory beside the destination.
fn member() -> impl Strategy<Value = Member> {
    use EntryType::{Directory, Link, Regular, Symlink};
    let kind = prop::sample::select(&[Regular, Regular, Directory, Symlink, Symlink, Link]);
    let name = prop_oneof![
        12 => r"(\./)?(a|b|planted)(/(a|secret))?",
        1 => r"(\.|@|\.\.|a/\.\./\.\.)(/beside)?(/secret|/new)?",
    ];
    let link = r"(@|\.\./beside|\.\.|\.|a|b|planted)(/secret)?";
    (kind, name, link).prop_map(|(kind, name, link)| Member { kind, name, link })
}

fn as_tar(members: &[Member]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for Member { kind, name, link } in members {
        let records = [("path", name.as_bytes()), ("linkpath", link.as_bytes())];
        archive.append_pax_extensions(records).unwrap();
        let content: &[u8] = if kind.is_file() { b"changed" } else { b"" };
        let mut header = Header::new_ustar();
        header.set_entry_type(*kind);
        header.set_mode(0o777);
        header.set_size(content.len() as u64);
        header.set_cksum();
        archive.append(&header, content).unwrap();
    }
    archive.into_inner().unwrap()
}

fn as_zip(members: &[Member]) -> Vec<u8> {
    let mut archive = rawzip::ZipArchiveWriter::new(Vec::new());
    for Member { kind, name, link } in members {
        let (file_type, content) = match kind {
            EntryType::Directory => (libc::S_IFDIR, ""),
            EntryType::Symlink => (libc::S_IFLNK, link.as_str()),
            _ => (libc::S_IFREG, "changed"),
        };
        let name = rawzip::path::EntryPath::verbatim(name.as_bytes());
        let (mut entry, config) =
            archive.new_file(name).unix_permissions(file_type | 0o777).start().unwrap();
        let mut data = config.wrap(&mut entry);
        data.write_all(content.as_bytes()).unwrap();
        let (_, descriptor) = data.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    archive.finish().unwrap()
}

proptest! {
    #![proptest_config(Config {
        cases: 150,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_random_archive_never_writes_outside_the_destination(
        mut members in prop::collection::vec(member(), 1..6),
        zip: bool,
    ) {
        let here = Workspace::after(&format!(
            "mkdir -p {HOME}/{{out,beside}}; cd {HOME}
             echo kept > beside/secret; ln -s ../beside out/planted"
        ));
        let beside = here.path(HOME).join("beside");
        for text in members.iter_mut().flat_map(|member| [&mut member.name, &mut member.link]) {
            *text = text.replace('@', beside.to_str().unwrap());
        }
        fs::write(here.path("archive"), if zip { as_zip(&members) } else { as_tar(&members) })?;
        let outside = format!(
            r"find . -path ./{HOME}/out -prune -o -printf '%p %y %m %n %s %T@ %C@\n'
              cat {HOME}/beside/secret"
        );
        let before = here.run(&outside);
        let status = here.attempt(&format!("sstage copy --extract archive {HOME}/out")).status;
        prop_assert!(matches!(status.code(), Some(0 | 1)), "{status}");
        prop_assert_eq!(here.run(&outside), before);
    }
}

#[test]
fn a_member_that_would_leave_the_destination_is_named() {
    let here = Workspace::after(
        "mkdir d beside; touch file beside/new; ln -s ../beside d/link
         tar -C d -cPf up.tar ../file; tar -C d -cf through.tar link link/new; rm beside/new",
    );
    here.fails("sstage copy --extract up.tar out", &["up.tar", "../file", "hint:"]);
    here.fails("sstage copy --extract through.tar out2", &["through.tar", "link", "hint:"]);
    assert!(!here.path("beside/new").exists());
}

#[test]
fn an_absolute_name_lands_inside_the_destination() {
    Workspace::after(
        "echo data > file; tar -cPf x.tar $PWD/file; rm file
         sstage copy --extract x.tar out; grep data out/$PWD/file; test ! -e file",
    );
}
