//! `--stage-out` with `live`: results go home while the job runs.

use crate::cluster::{Builder, Cluster, Shell};

/// `save N` writes this task's shard of a distributed checkpoint, and `mark N` the index of two
/// shards and the pointer. `wait_for NAME` holds a script until the test makes `~/NAME`.
pub const SAVING: &str = r#"
    cd $SSTAGE_DIR; mkdir -p ckpt
    save() { mkdir -p ckpt/step_$1; yes $1 | head -c 100000 >ckpt/step_$1/__${SLURM_PROCID}_0.distcp; }
    mark() { echo __0_0.distcp ${2-__1_0.distcp} >ckpt/step_$1/.metadata; echo step_$1 >ckpt/latest; }
    wait_for() { until [ -e ~/$1 ]; do sleep 0.05; done; }
    export -f save mark wait_for
"#;

pub fn quick() -> Builder {
    Cluster::builder().config("scratch.live_interval = '400ms'")
}

/// Waits until `live` has certainly looked at what was there before: twice a file goes home that came later.
fn let_it_look(node: &Shell, job: u32, dest: &str) {
    for _ in 0..2 {
        node.run(&format!("date +%N >/scratch/{job}/ckpt/probe-$HOSTNAME.bin")).ok();
        node.eventually(&format!(
            "cmp /scratch/{job}/ckpt/probe-$HOSTNAME.bin {dest}/probe-$HOSTNAME.bin"
        ));
    }
}

#[track_caller]
pub fn assert_nothing_hidden(alice: &Shell) {
    alice.eventually("find ~ -name '.sstage-*' | (! grep .)");
}

#[test]
fn a_save_waits_for_every_nodes_shard_and_its_pointer_for_the_save() {
    let cluster = quick().start();
    let alice = cluster.alice();
    let script = format!(
        r#"{SAVING}
        srun bash -ec 'mkdir -p ckpt; if [ $SLURM_PROCID = 0 ]; then save 1; mark 1; echo marked; else wait_for go; save 1; fi'
        wait_for end"#
    );
    let job = alice.sbatch("-N2 --stage-out=ckpt:run:live+merge", &script);
    job.wait_for("marked");
    let_it_look(&alice.on("n1"), job.id, "run");
    let_it_look(&alice.on("n2"), job.id, "run");
    alice.run("! test -e run/step_1 -o -e run/latest || exit 1; touch go").ok();
    alice.eventually("grep -x step_1 run/latest");
    alice.run("ls -A run/step_1").ok().stdout_is(".metadata\n__0_0.distcp\n__1_0.distcp");
    alice.run("touch end").ok();
    job.wait().completed().never_says("warning");
    assert_nothing_hidden(&alice);
    cluster.assert_clean();
}

#[test]
fn a_shard_that_is_still_open_holds_its_save_back_and_other_nodes_need_write_nothing() {
    let cluster = quick().nodes(3).start();
    let alice = cluster.alice();
    let script = format!(
        r#"{SAVING}
        srun bash -ec 'mkdir -p ckpt/checkpoint-1; cd ckpt/checkpoint-1; case $SLURM_PROCID in
            0) echo weights >model.safetensors; echo {{}} >trainer_state.json; echo marked;;
            1) exec 3>rng_state_1.pth; echo half >&3; echo opened; wait_for go; echo rest >&3;;
        esac'
        wait_for end"#
    );
    let job = alice.sbatch("-N3 --stage-out=ckpt:run:merge+live", &script);
    job.wait_for("marked").wait_for("opened");
    let_it_look(&alice.on("n1"), job.id, "run");
    let_it_look(&alice.on("n2"), job.id, "run");
    alice.run("test ! -e run/checkpoint-1; touch go").ok();
    alice.eventually("test -d run/checkpoint-1");
    alice.run("cat run/checkpoint-1/*; touch end").ok().stdout_is("weights\nhalf\nrest\n{}");
    job.wait().completed();
    cluster.assert_clean();
}

#[test]
fn a_file_goes_home_once_it_is_closed_and_a_log_as_it_grows_and_neither_twice() {
    let cluster = quick().start();
    let alice = cluster.alice();
    let script = format!(
        "{SAVING} cd ckpt; echo old >last.pt; echo old >notes.txt; exec 4>train.log; echo one >&4; wait_for go
        exec 3>last.pt 5>notes.txt; echo half >&3; echo half >&5; echo two >&4; echo rewriting; wait_for close
        echo rest >&3; exec 3>&- 5>&-; wait_for end; echo three >&4"
    );
    let job = alice.sbatch("-w n1 --stage-out=ckpt:run:live", &script);
    alice.eventually("grep old run/last.pt && grep old run/notes.txt && grep one run/train.log");
    let log = alice.run("stat -c %i run/train.log; touch go").ok().stdout;
    job.wait_for("rewriting");
    alice.eventually("grep two run/train.log");
    let_it_look(&alice.on("n1"), job.id, "run");
    alice.run("cat run/last.pt run/notes.txt; touch close").ok().stdout_is("old\nold");
    alice.eventually("grep rest run/last.pt && grep half run/notes.txt");
    let last = alice.run("stat -c %i run/last.pt; touch end").ok().stdout;
    job.wait().completed().never_says("warning");
    alice.run("cat run/train.log").ok().stdout_is("one\ntwo\nthree");
    alice.run("stat -c %i run/train.log run/last.pt").ok().stdout_is((log + &last).trim());
    assert_nothing_hidden(&alice);
    cluster.assert_clean();
}

#[test]
fn what_a_kill_cuts_short_goes_beside_dest_and_is_named() {
    let cluster = quick().start();
    let alice = cluster.alice();
    let script = format!(
        "{SAVING} save 1; mark 1 ''; head -c 5000 /dev/urandom >ckpt/last.pt; wait_for go
        save 2; exec 3>ckpt/last.pt; head -c 2000 /dev/urandom >&3; echo saving; sleep 999"
    );
    let job = alice.sbatch("--stage-out=ckpt:run:live", &script);
    alice.eventually("test -e run/last.pt -a -e run/latest && touch go");
    job.wait_for("saving").cancel();
    job.wait()
        .says("the save step_2 lacks a file that its framework writes, so it is in /pfs/alice/run.unfinished/1.0/step_2")
        .says("the save last.pt was not written to its end");
    alice
        .run("ls run; stat -c %s run/last.pt run.unfinished/1.0/last.pt")
        .ok()
        .stdout_is("last.pt\nlatest\nstep_1\n5000\n2000");
    assert_nothing_hidden(&alice);
    cluster.assert_clean();
}

#[test]
fn a_node_that_comes_back_empty_does_not_make_a_save_pass_for_whole() {
    let cluster = quick().start();
    let alice = cluster.alice();
    // The marker names no other shard, so only the nodes can tell that one is missing.
    let script = format!(
        r#"{SAVING} echo "$SLURM_SSTAGE_REQUEST" >~/request; echo up
        wait_for go; save 1; mark 1 ''; echo marked; sleep 999"#
    );
    let job = alice.sbatch("-N2 --no-kill --stage-out=ckpt:run:resume+live", &script);
    job.wait_for("up");
    cluster.kill_node("n2");
    alice.run("touch go").ok();
    job.wait_for("marked").cancel().wait();
    alice.eventually("test -d run.unfinished/1.0/step_1");

    // Slurm may run the job's epilog on the node once it is back.
    cluster.boot_node("n2");
    let job = "SLURM_JOB_ID=1 SLURM_JOB_UID=2001 SLURM_JOB_GID=$(id -g alice) SLURM_JOB_USER=alice
        SLURM_JOB_NODELIST=n[1-2] SLURM_JOB_NUM_NODES=2";
    let epilog = r#"SPANK_SSTAGE_REQUEST="$(cat /pfs/alice/request)" /usr/libexec/sstage/epilog"#;
    cluster.node("n2").run(&format!("{} {epilog}", job.replace('\n', " "))).ok();
    alice.run("test ! -e run/step_1; test -d run.unfinished/1.0/step_1").ok();
}

#[test]
fn a_dead_node_leaves_whole_saves_at_dest_and_the_others_parts_beside_it() {
    let cluster = quick().start();
    let alice = cluster.alice();
    let script = format!(
        r#"{SAVING}
        [ -z "$SLURM_RESTART_COUNT" ] || {{ srun ls -A ckpt; exit; }}
        srun bash -c 'save 1'; mark 1; wait_for go
        srun bash -c '[ $SLURM_PROCID = 1 ] || {{ save 2; mark 2; echo marked; }}; sleep 999'"#
    );
    let job = alice.sbatch("-N2 --requeue --stage-out=ckpt:run:resume+live", &script);
    alice.eventually("test -e run/latest && touch go");
    job.wait_for("marked");
    cluster.kill_node("n2");
    cluster.boot_node("n2");
    job.start_again()
        .wait()
        .completed()
        .says("with step_1")
        .says("run.unfinished/1.0")
        .says("latest\nstep_1");
    alice
        .run("ls run; cat run/latest; ls run.unfinished/1.0")
        .ok()
        .stdout_is("latest\nstep_1\nstep_1\nlatest\nstep_2");
    assert_nothing_hidden(&alice);
    cluster.assert_clean();
}

#[test]
fn a_run_that_comes_back_to_life_replaces_nothing_of_a_later_one() {
    let cluster = quick().start();
    let alice = cluster.alice();
    let script = format!(
        r#"{SAVING} run=${{SLURM_RESTART_COUNT-0}}; echo run $run >ckpt/last.pt; exec 3>>ckpt/train.log; echo run $run >&3
        wait_for go-$run; echo late $run >ckpt/last.pt; echo late $run >&3; echo wrote >~/wrote-$run; wait_for end"#
    );
    let job = alice.sbatch("--requeue --stage-out=ckpt:run:resume+live", &script);
    alice.eventually("grep 'run 0' run/last.pt && grep 'run 0' run/train.log");
    // The controller gives the node up, which goes on with its job.
    cluster.stop_slurmd("n1");
    cluster.root().run("scontrol update NodeName=n1 State=DOWN Reason=silent").ok();
    job.start_again();
    alice.eventually("grep 'run 1' run/last.pt && grep 'run 1' run/train.log && touch go-0");
    alice.eventually("test -e wrote-0");
    cluster.logs("n1", "Slurm no longer counts this run");
    cluster.start_slurmd("n1");
    cluster.root().run("scontrol update NodeName=n1 State=RESUME").ok();
    cluster.node("n1").eventually("test ! -e /scratch/1");
    alice
        .run("cat run/last.pt run/train.log; touch go-1 end")
        .ok()
        .stdout_is("run 1\nrun 0\nrun 1");
    job.wait().completed();
    alice.run("cat run/last.pt run/train.log").ok().stdout_is("late 1\nrun 0\nrun 1\nlate 1");
}

#[test]
fn a_long_job_is_pruned_as_it_goes_at_dest_and_in_scratch() {
    let cluster = quick().start();
    let alice = cluster.alice();
    let script = format!(
        "{SAVING} for step in 1 2 3 4; do srun bash -c \"save $step\"; mark $step; wait_for run/step_$step; done; wait_for end"
    );
    let job =
        alice.sbatch("-N2 --stage-out=ckpt:run:resume+live --prune-checkpoints=run:2", &script);
    let is_pruned = |dir: &str| format!("test \"$(cd {dir}; echo step_*)\" = 'step_3 step_4'");
    alice.eventually(&is_pruned("run"));
    for node in cluster.nodes() {
        alice.on(&node).eventually(&is_pruned("/scratch/1/ckpt"));
    }
    job.wait_for("pruned 1 save");
    alice.run("touch end").ok();
    job.wait().completed();
    alice.run(&is_pruned("run")).ok();
    cluster.assert_clean();
}

#[test]
fn a_queued_job_that_holds_up_pruning_is_named_once() {
    let cluster = quick().start();
    let alice = cluster.alice();
    let script = format!(
        "{SAVING} wait_for go; for step in 1 2 3 4; do save $step; mark $step ''; wait_for run/step_$step; done"
    );
    let job = alice.sbatch("--stage-out=ckpt:run:resume+live --prune-checkpoints=run:1", &script);
    let evaluation = alice.sbatch("--hold", "ls run/");
    alice.run("touch go").ok();
    job.wait().completed();
    alice.run("cd run; echo step_*").ok().stdout_is("step_1 step_2 step_3 step_4");
    let told = format!("grep -c 'until job {} has ended' slurm-{}.out", evaluation.id, job.id);
    alice.run(&told).ok().stdout_is("1");
}

#[test]
fn a_program_may_delete_saves_while_they_are_copied() {
    let cluster = quick().start();
    let _volume = cluster.mount_slowfs("/common", "/slow", "writable,ttl=0,delay_us=3000");
    let alice = cluster.alice();
    let script = format!(
        r#"{SAVING} srun bash -ec 'for step in $(seq 40); do
            save $step; [ $SLURM_PROCID = 1 ] || mark $step; rm -rf ckpt/step_$((step - 2)); sleep 0.1
        done'"#
    );
    let job = alice.sbatch("-N2 --stage-out=ckpt:/slow/run:merge+live", &script);
    job.wait().completed().never_says("error").never_says("not getting home");
    alice.run("cd /common/run; cat latest; for save in step_*; do ls $save/{.metadata,__0_0.distcp,__1_0.distcp}; done").ok().says("step_40\n");
    cluster.assert_clean();
}

#[test]
fn a_dest_that_fails_for_a_while_is_told_once_and_one_that_stays_so_is_fetched() {
    let cluster = quick().start();
    let _volume = cluster.mount_slowfs("/common", "/slow", "writable,ttl=0,control=/tmp/faults");
    let (alice, root) = (cluster.alice(), cluster.root());
    let fail = "echo fail=write,error=EDQUOT,match=distcp >/tmp/faults";
    root.run(fail).ok();
    let script = format!(
        "{SAVING} srun bash -c 'save 1'; mark 1; wait_for go; srun bash -c 'save 2'; mark 2"
    );
    let job = alice.sbatch("-N2 --stage-out=ckpt:/slow/run:resume+live", &script);
    job.wait_for("results of node n1 are not getting home: cannot write /slow/run/step_1/__0_0.distcp: Quota exceeded");
    root.run(": >/tmp/faults").ok();
    job.wait_for("results of node n1 are getting home again");
    alice.eventually("grep step_1 /common/run/latest");
    root.run(fail).ok();
    alice.run("touch go").ok();
    job.wait().says("the results stay on n1").says("the results stay on n2");
    root.run(": >/tmp/faults").ok();
    alice
        .on("n1")
        .run("sstage fetch 1; test ! -e /common/run/step_2")
        .ok()
        .says("may lack files from n2");
    alice.on("n2").run("sstage fetch 1").ok();
    alice
        .run("cd /common; cat run/latest; ls -A run/step_2; ls -d run*; ls -d .sstage-saves-* || :")
        .ok()
        .stdout_is("step_2\n.metadata\n__0_0.distcp\n__1_0.distcp\nrun");
}

#[test]
fn in_a_bucket_a_saves_marker_goes_last() {
    let cluster = Cluster::builder()
        .config("scratch.live_interval = '400ms'\nvolume = [{ path = '/bucket', kind = 'object' }]")
        .start();
    let _volume =
        cluster.mount_slowfs("/common", "/bucket", "writable,bucket,ttl=0,control=/tmp/faults");
    let (alice, root) = (cluster.alice(), cluster.root());
    root.run("echo hang=rename,match=run/step_1/.metadata >/tmp/faults").ok();
    let job = alice.sbatch(
        "-N2 --stage-out=ckpt:/bucket/run:resume+live",
        &format!("{SAVING} srun bash -c 'save 1'; mark 1"),
    );
    alice.eventually(
        "test -e /common/run/step_1/__0_0.distcp -a -e /common/run/step_1/__1_0.distcp",
    );
    alice.run("test ! -e /common/run/step_1/.metadata -a ! -e /common/run/latest").ok();
    root.run(": >/tmp/faults").ok();
    job.wait().completed().never_says("warning");
    alice.run("cat /common/run/{step_1/.metadata,latest}").ok().says("distcp\nstep_1");
    cluster.assert_clean();
}

#[test]
fn files_globs_and_clashing_logs_go_where_they_would_without_live() {
    let cluster = quick().start();
    let alice = cluster.alice();
    let script = format!(
        r#"{SAVING} srun bash -ec 'mkdir -p logs own/empty; echo $SLURMD_NODENAME | tee a.csv >own/file; echo same >model.bin
            exec 3>logs/train.log; echo one $SLURMD_NODENAME >&3; wait_for go; echo two $SLURMD_NODENAME >&3; wait_for end'"#
    );
    let entries =
        "logs:logs:merge+live,own:own:live,model.bin:final:merge+live,'*.csv:tables/%N:live'";
    let job = alice.sbatch(&format!("-N2 --stage-out={entries}"), &script);
    alice.eventually("grep n1 logs/train.log && grep n2 logs.conflicts/1/n2/train.log && touch go");
    alice.eventually(
        "cat final own/n[12]/file tables/n[12]/a.csv && grep two logs.conflicts/1/n2/train.log",
    );
    alice.run("touch end").ok();
    job.wait().completed().says("logs/train.log is the file from n1");
    let all = alice.run("ls -d own/n2/empty; cat final logs/* logs.conflicts/1/*/*").ok();
    all.stdout_is("own/n2/empty\nsame\none n1\ntwo n1\none n2\ntwo n2");
    assert_nothing_hidden(&alice);
    cluster.assert_clean();
}

#[test]
fn a_killed_supervisor_is_started_again() {
    let cluster = quick().start();
    let alice = cluster.alice();
    let job = alice
        .sbatch("-w n1 --stage-out=ckpt:run:live", &format!("{SAVING} echo ready; wait_for end"));
    job.wait_for("ready");
    cluster.node("n1").eventually("pkill -KILL -f 'sync::[S]upervisor'");
    let_it_look(&alice.on("n1"), job.id, "run");
    alice.run("touch end").ok();
    job.wait().completed();
    cluster.assert_clean();
}

#[test]
fn what_is_replaced_faster_than_it_comes_to_rest_still_goes_home() {
    let cluster = Cluster::builder().config("scratch.live_interval = '4s'").nodes(1).start();
    let script = format!(
        "{SAVING} cd ckpt; for ((i = 1; ; i++)); do
            echo $i >last.pt; mkdir step_$i; echo $i >step_$i/model.pt; rm -rf step_$((i - 1)); sleep 1
            if ls ~/run/last.pt ~/run/step_*; then break; fi
        done"
    );
    cluster.alice().sbatch("--stage-out=ckpt:run:live", &script).wait().completed();
    cluster.assert_clean();
}

#[test]
fn the_pointer_that_was_written_last_wins_and_a_tagged_save_waits_for_its_ranks() {
    let cluster = quick().start();
    let alice = cluster.alice();
    let script = format!(
        r#"{SAVING}
        mkdir ckpt/warm; echo w >ckpt/warm/mp_rank_00_model_states.pt; echo warm >ckpt/latest; wait_for run/latest
        srun bash -ec 'mkdir ckpt/hot; exec 3>ckpt/hot/zero_pp_rank_${{SLURM_PROCID}}_optim_states.pt; echo w >&3
            if [ $SLURM_PROCID = 0 ]; then touch ~/open; wait_for go; else exec 3>&-; wait_for open; echo hot >ckpt/latest; echo marked; fi'"#
    );
    let job = alice.sbatch("-N2 --stage-out=ckpt:run:resume+live", &script);
    job.wait_for("marked");
    let_it_look(&alice.on("n2"), job.id, "run");
    alice.run("test ! -e run/hot; cat run/latest; touch go").ok().stdout_is("warm");
    job.wait().completed().never_says("warning");
    alice.run("cat run/latest; ls run/hot | wc -l").ok().stdout_is("hot\n2");
    cluster.assert_clean();
}

#[test]
fn an_emptied_or_shortened_file_of_any_name_spares_the_copy_at_dest() {
    let cluster = quick().nodes(1).start();
    let alice = cluster.alice();
    let script = format!(
        "{SAVING} cd ckpt; head -c 5000 /dev/urandom | tee last.pt >state.chk; echo [1] >state.json
        for file in *; do wait_for run/$file; done
        : >last.pt; exec 3>state.chk 4>state.json; head -c 2000 /dev/urandom >&3; echo saving; sleep 999"
    );
    let job = alice.sbatch("--stage-out=ckpt:run:live", &script);
    job.wait_for("saving");
    let_it_look(&alice.on("n1"), job.id, "run");
    alice.run(&format!("scancel {}", job.id)).ok();
    job.wait().says("state.chk was not written to its end");
    alice
        .run("stat -c %s run/{last,state}.* run.unfinished/*/state.chk")
        .ok()
        .stdout_is("5000\n5000\n4\n2000");
    cluster.assert_clean();
}
