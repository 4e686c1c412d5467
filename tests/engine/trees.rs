//! What `sstage copy` keeps, and the trees that it must cope with.

use crate::lab::{Lab, assert_mentions, dig};

#[test]
fn modes_times_and_links_are_kept_whatever_the_umask() {
    let lab = Lab::after("");
    let said = lab.user(
        r"mkdir -p src/{open,sealed/inner,empty}; cd src
          echo a > sealed/inner/a; ln sealed/inner/a open/b; ln open/b c; ln -s ../c open/link
          : > nothing; head -c 3000000 /dev/urandom > big; echo x > $'any\n\xff\e[2J byte'
          chmod 666 c; chmod 400 big; chmod 1777 open; chmod 555 sealed/inner sealed .
          touch -d '1999-01-01 00:00:00.123456789' big sealed; touch -hd 2001-01-01 open/link
          cd ..; umask 077; sstage copy src copy",
    );
    lab.assert_same("src", "copy");
    assert_mentions(&said, &["copied 6 files, 2.9 MiB in "]);
}

#[test]
fn one_file_is_copied_under_the_name_given() {
    let lab = Lab::after("echo data > file; ln -s file link");
    lab.user("sstage copy link copy");
    lab.assert_same("file", "copy");
}

#[test]
fn a_copy_hands_out_no_rights_and_its_owner_can_read_it() {
    let lab = Lab::after("mkdir src; echo > src/tool; chmod 6755 src/tool; chmod 055 src");
    assert_eq!(
        lab.user("sstage copy src copy 2>/dev/null; stat -c %a copy copy/tool"),
        "555\n755\n"
    );
}

#[test]
fn holes_are_kept_even_where_the_source_cannot_list_them() {
    let lab = Lab::after(
        "mkdir src; truncate -s 20M src/{holes,void}; truncate -s 1T huge
         for at in 0 5000 9437184; do echo data | dd of=src/holes bs=1 seek=$at conv=notrunc; done
         echo end >> huge",
    );
    lab.mount_slowfs("src", "delay_us=0");
    lab.user("sstage copy src local; sstage copy slow remote; sstage copy huge huge2");
    for copy in ["local", "remote"] {
        lab.assert_same("src", copy);
        assert_eq!(lab.root(&format!("du -s {copy} | cut -f1")), lab.root("du -s src | cut -f1"));
    }
    assert_eq!(
        lab.root("stat -c %s,%b huge2; tail -c 4 huge2"),
        lab.root("stat -c %s,%b huge; echo end")
    );
}

#[test]
fn a_tree_deeper_than_path_max_is_copied_with_few_descriptors() {
    let lab = Lab::after("mkdir -p src/wide/{1..60}/{1..3}; touch src/wide/{1..60}/{1..3}/{a,b}");
    dig(&lab.open("src"), 1500);
    lab.user("ulimit -n 32; sstage copy src copy");
    let list = |top| lab.root(&format!(r"find {top} -printf '%d %f %y %m %T@\n' | sed 1d | sort"));
    assert!(list("src") == list("copy"));
}

#[test]
fn big_files_on_shared_storage_are_copied_with_few_descriptors() {
    let lab =
        Lab::after("mkdir src; for n in {1..24}; do head -c 2100000 /dev/urandom > src/$n; done");
    lab.mount_slowfs("src", "delay_us=500");
    lab.user("ulimit -n 48; sstage copy slow tree; sstage copy 'slow/*' matches");
    lab.root("diff -r src tree; diff -r src matches");
}

#[test]
fn a_copy_needs_no_more_threads_than_it_may_start() {
    let lab = Lab::after("mkdir src; touch src/{1..200}");
    lab.mount_slowfs("src", "delay_us=1000");
    lab.root("ulimit -u 4; setpriv --reuid=61001 bin/sstage --config config copy slow copy");
    lab.assert_same("src", "copy");
}

#[test]
fn a_destination_inside_the_source_is_left_out() {
    let lab = Lab::after("mkdir -pm 777 src/sub; echo a > src/sub/a");
    assert_mentions(
        &lab.user("sstage copy src src/sub/copy"),
        &["src/sub/copy is the destination"],
    );
    assert_eq!(lab.root("cd src/sub/copy; find . | sort"), ".\n./sub\n./sub/a\n");
}

#[test]
fn a_source_is_never_copied_onto_itself() {
    let lab = Lab::after("");
    lab.user("mkdir -p a/b/b; echo outer > a/b/f; echo inner > a/b/b/f");
    for operands in ["a a/.", "a/b/f a/b/f", "a/b a"] {
        lab.user_fails(&format!("sstage copy {operands}"), &["that is the source"]);
    }
    assert_eq!(lab.root("cat a/b/f"), "outer\n");
}

#[test]
fn excluded_entries_are_not_even_read() {
    let lab = Lab::after(
        "mkdir -p src/{a/raw,raw,.git}; touch src/{keep,x.tmp,a/y.tmp,a/raw/1,raw/1}
         chmod 0 src/.git src/x.tmp",
    );
    lab.user("sstage copy src copy --exclude '*.tmp' --exclude .git --exclude 'raw/*'");
    assert_eq!(lab.root("cd copy; find * | sort | xargs"), "a a/raw a/raw/1 keep raw\n");
}

#[test]
fn special_files_are_reported_and_never_opened() {
    let lab = Lab::after("mkdir src; mkfifo src/pipe; mknod src/zero c 1 5; touch src/file");
    std::os::unix::net::UnixListener::bind(lab.path("src/socket")).unwrap();
    let said = lab.user("sstage copy src copy");
    assert_mentions(&said, &["pipe is a pipe", "zero is a device", "socket is a socket"]);
    assert_eq!(lab.root("ls copy"), "file\n");
    lab.user_fails("sstage copy src/pipe other", &["it is a pipe"]);
    lab.user_fails("sstage copy src/file src/pipe", &["not a regular file"]);
}

#[test]
fn warnings_are_bounded() {
    let lab = Lab::after("mkdir src; mkfifo src/{1..50}");
    let said = lab.user("sstage copy src copy");
    assert_eq!(said.matches("is a pipe").count(), 20);
    assert_mentions(&said, &["30 more warnings"]);
}

#[test]
fn a_python_environment_gets_one_warning() {
    let lab = Lab::after("mkdir -p src/env/conda-meta; touch src/env/pyvenv.cfg");
    let said = lab.user("sstage copy src copy");
    assert_eq!(said.matches("src/env is a Python env").count(), 1);
    assert!(said.contains("bin/activate") && said.contains("python -m MODULE"), "{said}");
}

#[test]
fn a_failure_names_the_side_the_path_and_the_fix() {
    let lab = Lab::after(
        r"mkdir -p src closed/dir small locked; chmod 700 closed/dir
          echo > src/$'se\ncret'; chmod 600 src/*; head -c 100000 /dev/urandom > big
          mount -t tmpfs -o size=16k none small",
    );
    lab.user_fails("sstage copy missing a", &["cannot read missing: No such file"]);
    lab.user_fails("sstage copy src b", &[r"cannot read src/se\ncret: Permission denied"]);
    lab.user_fails("sstage copy closed c", &["cannot read closed/dir: Permission denied"]);
    lab.user_fails("sstage copy big locked/d", &["cannot write locked/d: Permission denied"]);
    lab.user_fails("sstage copy big no/e", &["cannot write into no: No such file"]);
    lab.user_fails("sstage copy big small/f", &["cannot write small/f: No space left"]);
    assert_eq!(lab.root("ls -A small"), "");
}

#[test]
fn the_source_volumes_request_limit_holds() {
    let lab = Lab::after(
        r#"mkdir src; for n in {1..100}; do echo $n > src/$n; done
           printf '[[volume]]\npath = "%s"\nkind = "pfs"\nmax_requests = 3' $PWD/slow > config"#,
    );
    lab.mount_slowfs("src", "delay_us=2000");
    lab.user("sstage copy slow copy");
    assert_eq!(lab.slowfs_count("peak_in_flight"), 3);
}

#[test]
fn a_small_file_costs_three_requests() {
    let lab = Lab::after("mkdir src; for n in {1..1000}; do echo $n > src/$n; done");
    lab.mount_slowfs("src", "delay_us=100,ttl=3600");
    lab.user("sstage copy slow copy");
    assert!(lab.slowfs_count("round_trips") <= 3050, "{}", lab.root("cat slow/.slowfs-stats"));
}

#[test]
fn a_terminal_gets_a_bar_once_a_slow_copy_is_sized() {
    let lab = Lab::after(
        "mkdir src; echo first >src/a; echo last >src/gate; echo hang=read,match=gate >faults
        chmod 666 faults",
    );
    lab.mount_slowfs("src", &format!("control={}", lab.path("faults").display()));
    lab.user(
        r#"timeout 100 script -qefc 'bin/sstage --config config copy slow copy' seen </dev/null >/dev/null &
        timeout 100 sh -c 'until grep -qs "[[]#.*copying" seen; do sleep 0.1; done'; : >faults; wait $!"#,
    );
    lab.assert_same("src", "copy");
}
