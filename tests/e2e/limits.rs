//! Past each limit the answer is clear, and comes within a cap on memory and CPU time.

use crate::cluster::Cluster;

const CAPPED: &str = "ulimit -d 400000 -t 20";

#[test]
fn a_request_or_script_past_its_limit_is_answered_at_submission() {
    let cluster = Cluster::start();
    let submit = |lines: &str| {
        let script = format!("{{ echo '#!/bin/bash'; {lines}; echo true; }} >job.sh");
        cluster.alice().run(&format!("{script}; {CAPPED}; sbatch --hold job.sh"))
    };
    submit("seq -f '#SBATCH --stage-to-scratch=/d/%g' 2000").exits(1).says("the limit is 500");
    submit("echo \"#SBATCH --stage-to-scratch=/$(printf %0100000d 1)\"")
        .exits(1)
        .says("the limit is 98304");
    submit("yes 'echo filler >/tmp/x' | head -c 3M; echo")
        .ok()
        .says("sstage: warning")
        .says("larger than 1.0 MiB");
}

#[test]
fn a_tree_far_deeper_than_any_path_is_staged_and_freed() {
    let cluster = Cluster::start();
    cluster.alice().run("mkdir deep; cd deep; perl -e 'mkdir q(d) and chdir q(d) or die for 1..5000; open F, q(>end)'").ok();
    cluster.alice().run(&format!("{CAPPED}; sstage copy deep /tmp/deep")).ok().says("1 file");
    let job = cluster
        .alice()
        .sbatch("--stage-to-scratch=deep", "find $SSTAGE_DIR -name end -printf 'depth %d'");
    job.wait().completed().says("depth 5002");
    cluster.assert_clean();
}
