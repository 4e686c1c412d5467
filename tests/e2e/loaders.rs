//! Real data loaders from PyPI on what sstage has staged: `make test-loaders`.

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::cluster::{Cluster, make};

static PACKAGES: LazyLock<PathBuf> = LazyLock::new(|| make("loaders-build").join("loaders"));

const WRITE_SHARDS: &str = r#"
import webdataset
with webdataset.ShardWriter("shards/%03d.tar", maxcount=50, verbose=0) as shards:
    for number in range(1000):
        shards.write({"__key__": f"{number:04}", "cls": number % 10, "bin": bytes(number)})
"#;

#[test]
fn webdataset_reads_every_sample_once_over_the_shares_of_all_nodes() {
    let cluster = Cluster::builder()
        .nodes(4)
        .setting("LAB", PACKAGES.to_str().unwrap())
        .setup("cp -r /lab/. /usr/lib/python3/dist-packages")
        .config("[[volume]]\npath = \"/pfs\"\nkind = \"pfs\"")
        .start();
    let alice = cluster.alice();
    alice.write("write.py", WRITE_SHARDS);
    alice.write("read.py", include_str!("../../examples/split/read.py"));
    alice.run("mkdir shards; python3 write.py").ok();
    let job = alice.sbatch("", include_str!("../../examples/split/job.sbatch"));
    let ended = job.wait().completed().says("staged 5 files").says("and 0 B from each other");
    let mut samples: Vec<&str> =
        ended.output.lines().filter(|line| line.starts_with("sample")).collect();
    samples.sort_unstable();
    let all: Vec<String> =
        (0..1000).map(|number| format!("sample {number:04} {}", number % 10)).collect();
    assert_eq!(samples, all);
    cluster.assert_clean();
}
