//! URLs as sources and as DESTs, against a real S3 server and against one that misbehaves.

mod commands;
mod results;
mod sources;

use crate::cluster::{Builder, Cluster, quoted};

/// The address of tests/fixtures/odd_store.py's objects, for those who read them as web pages.
const WEB: &str = "http://127.0.0.1:8400/odd";

/// A small tree, with a file that is read in several ranges.
const SET: &str = "mkdir -p set/{a,b/c}; echo one >set/a/1.txt; echo two >'set/b/c/2 #%+é.txt'
    echo log >set/a/run.log; : >set/none; head -c 20000000 /dev/urandom >set/big";

/// Starts tests/fixtures/odd_store.py on alice's directory `odd`, as her S3 endpoint.
fn with_odd_store(builder: Builder) -> Cluster {
    let cluster = builder.start();
    let alice = cluster.alice();
    alice.write("odd_store.py", include_str!("../../fixtures/odd_store.py"));
    alice
        .run(
            r"mkdir -p .aws odd/{keys,next,denied}; : >odd/sent
            printf '[default]\nendpoint_url = http://127.0.0.1:8400\n' >.aws/config
            setsid python3 odd_store.py 8400 odd &>odd.log &",
        )
        .ok();
    alice.eventually(": </dev/tcp/127.0.0.1/8400");
    cluster
}

/// Gives the odd store objects, each with its content.
fn put_odd(cluster: &Cluster, objects: &[(&str, &str)]) {
    let put = |(key, text): &(&str, &str)| {
        format!("printf %s {} >odd/keys/{}\n", quoted(text), quoted(&key.replace('/', "%2F")))
    };
    cluster.alice().run(&objects.iter().map(put).collect::<String>()).ok();
}

/// The bytes of content that the odd store has sent since this was last asked.
fn sent_by_odd(cluster: &Cluster) -> u64 {
    let lengths = cluster.alice().run("cat odd/sent; : >odd/sent").ok().stdout;
    lengths.lines().map(|length| length.parse::<u64>().unwrap()).sum()
}
