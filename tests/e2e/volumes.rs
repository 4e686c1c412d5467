//! `sstage volumes`, on real mounts.

use crate::cluster::{Cluster, Ran};

#[track_caller]
fn row(listing: &Ran, path: &str) -> String {
    let line = listing.stdout.lines().find(|line| line.starts_with(&format!("{path} ")));
    let line = line.unwrap_or_else(|| panic!("no row for {path}\n{listing}"));
    line.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn each_volume_is_shown_as_it_stands_and_a_hung_one_blocks_nothing() {
    let config = r#"volume = [
        { path = "/results", kind = "pfs", description = "our results" },
        { path = "/datasets", kind = "dataset" },
        { path = "/common", kind = "dataset" },
        { path = "/empty", kind = "sfs" },
        { path = "/missing", kind = "object" },
        { path = "/hung", kind = "sfs" },
        { path = "s3://results", kind = "object" },
        { path = "hf://models", kind = "object", description = "our models" },
    ]"#;
    let cluster = Cluster::builder()
        .config(config)
        .setup("mkdir /empty /small; mount -t tmpfs -o size=8M tmpfs /small; ln -s /small /results")
        .setup("head -c 2M /dev/zero >/small/file")
        .start();
    cluster.mount_slowfs("/common", "/hung", "ttl=0").signal("STOP");

    // Through a pipe, which a process stuck on the volume must not hold open.
    let listing = cluster.alice().run("sstage volumes | cat").ok();
    assert_eq!(
        row(&listing, "/results"),
        "/results pfs read-write mounted 8.0 MiB 2.0 MiB our results"
    );
    assert!(row(&listing, "/datasets").contains("dataset read-only mounted"));
    assert!(row(&listing, "/common").contains("dataset read-only in jobs mounted"));
    assert!(row(&listing, "/empty").contains("unmounted"));
    assert!(row(&listing, "/missing").contains("unmounted"));
    assert!(row(&listing, "/hung").contains(" hung - -"));
    assert!(row(&listing, "s3://results").contains("object read-write remote - -"));
    assert!(row(&listing, "hf://models").ends_with("read-only remote - - our models"));
    cluster.root().eventually("! pgrep -x sstage");
}

#[test]
fn with_no_config_the_mount_table_serves() {
    let cluster = Cluster::builder().scratch("n1", "64M", 128).start();
    let json = cluster.alice().on("n1").run("sstage volumes --json").ok().stdout;
    let rows: Vec<serde_json::Value> = serde_json::from_str(&json).unwrap();
    let find = |path: &str| rows.iter().find(|row| row["path"] == path);
    assert_eq!(find("/scratch").unwrap()["file_system"], "ext4", "{json}");
    assert_eq!(find("/dev/shm").unwrap()["kind"], "local");
    assert_eq!(find("/datasets").unwrap()["read_only"], true);
    assert!(find("/proc").is_none() && find("/run").is_none(), "{json}");
}
