//! Results that want one name, or whose SRC or DEST is not what the user thought.

use crate::cluster::Cluster;

/// Each file below the current directory, with what it holds.
const SHOW: &str = "grep -r '' | sort | xargs";

#[test]
fn a_file_lands_inside_a_dest_that_ends_in_a_slash() {
    let cluster = Cluster::builder().config("[[volume]]\npath = '/pfs'\nkind = 'pfs'").start();
    let alice = cluster.alice();
    let script =
        "cd $SSTAGE_DIR; echo model >model.pt; echo metrics >metrics.json; mkdir d; echo in >d/f";
    alice.sbatch("--stage-out=model.pt:r/one/,metrics.json:r/one/,d:r/dir/", script);
    alice.sbatch(
        "--array=1-3 --stage-out=m%a:r/all/",
        "echo task >$SSTAGE_DIR/m$SLURM_ARRAY_TASK_ID",
    );
    cluster.assert_clean();
    alice.run(&format!("cd r; {SHOW}")).ok().stdout_is(
        "all/m1:task all/m2:task all/m3:task dir/f:in one/metrics.json:metrics one/model.pt:model",
    );
    let options = "--stage-to-scratch=r/all/m1:in/,r/all/m2:in/,r/dir:whole/";
    alice
        .run(&format!("srun {options} sh -c \"cd \\$SSTAGE_DIR; {SHOW}\""))
        .ok()
        .stdout_is("in/m1:task in/m2:task whole/f:in");
    alice
        .run("sstage copy r/all/m1 new/; sstage copy r/all/m2 new/; ls new | xargs")
        .ok()
        .stdout_is("m1 m2");
    alice
        .try_sbatch("--stage-to-scratch=r/one:in/,r/dir:in/", "true")
        .fails()
        .says("[stage-collision]");
}

#[test]
fn two_entries_that_land_on_one_name_are_both_kept() {
    let cluster = Cluster::start();
    let script =
        "cd $SSTAGE_DIR; mkdir a b; echo a >a/log; echo b >b/log; echo same | tee {a,b}/equal
        echo x >x; echo y >y";
    let options = "-w n1 --stage-out=a:r/dir,b:r/dir,x:r/file,y:r/file";
    let job = cluster.alice().sbatch(options, script).wait().completed();
    job.says("sstage: warning: /pfs/alice/r/dir/log is another of the job's results")
        .says("/pfs/alice/r/dir.conflicts/1/n1/log")
        .never_says("dir/equal");
    cluster.alice().run(&format!("cd r; {SHOW}")).ok().stdout_is(
        "dir.conflicts/1/n1/log:b dir/equal:same dir/log:a file.conflicts/1/n1/file:y file:x",
    );
    cluster.assert_clean();
}

#[test]
fn of_two_nodes_the_lowest_that_changed_a_file_keeps_its_name() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    alice.run("mkdir -p r/m; cd r/m; echo old | tee first second both neither").ok();
    let inode = alice.run("stat -c %i r/m/neither").ok().stdout;
    let script = r#"srun sh -c 'cd $SSTAGE_DIR/out; hostname >both; echo same >equal
        case $(hostname) in n1) hostname >first;; n2) hostname >second;; esac'"#;
    let job = alice.sbatch("-N2 --stage-to-scratch=r/m:out --stage-out=out:r/m:merge", script);
    job.wait().completed().says("r/m/both is the file from n1; a different one from n2 is in /pfs/alice/r/m.conflicts/1/n2/both");
    cluster.assert_clean();
    alice.run(&format!("cd r; {SHOW}")).ok().stdout_is(
        "m.conflicts/1/n2/both:n2 m/both:n1 m/equal:same m/first:n1 m/neither:old m/second:n2",
    );
    alice.run("stat -c %i r/m/neither").stdout_is(&inode);
    alice.run("ls -A r | xargs").stdout_is("m m.conflicts");
}

#[test]
fn a_file_that_can_go_nowhere_else_stays_on_its_node() {
    let cluster = Cluster::start();
    cluster.alice().run("touch r.conflicts").ok();
    let script = "cd $SSTAGE_DIR; mkdir a b; echo a >a/log; echo b >b/log";
    cluster
        .alice()
        .sbatch("-w n1 --stage-out=a:r,b:r", script)
        .wait()
        .says("the results stay on n1");
    let both = cluster.node("n1").run("cat /pfs/alice/r/log /scratch/.sstage/kept/1.0/b/log");
    both.ok().stdout_is("a\nb");
}

#[test]
fn a_src_that_no_node_has_keeps_the_results_and_one_that_rank_0_has_is_no_news() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    alice.run("echo data >set").ok();
    let write = |name: &str| format!("mkdir $SSTAGE_DIR/{name}; hostname >$SSTAGE_DIR/{name}/f");
    // In the second job, the other node never runs a step.
    for (options, script) in [
        (
            "--stage-to-scratch=set --stage-out=out:r/%j",
            format!("srun touch $SSTAGE_DIR/junk; {}", write("out")),
        ),
        ("-J fit --stage-out=out:r/%x:merge", write("out")),
    ] {
        let job = alice.sbatch(&format!("-N2 {options}"), &script).wait().completed();
        job.never_says("sstage: error").never_says("sstage: warning");
    }
    cluster.assert_clean();
    alice.run(&format!("cd r; ls -A | xargs; {SHOW}")).ok().stdout_is("1 fit\n1/n1/f:n1 fit/f:n1");

    let job =
        alice.sbatch("-N2 --stage-out=output:res", &format!("srun sh -c '{}'", write("outputs")));
    let job = job.wait().says("left no `output` in scratch to copy out; the results stay on n1");
    job.says("the results stay on n2").says("then run: sstage fetch 3 job-3 --nodes n2");
    alice.run("sstage fetch 3 --nodes 'n[1-2]'").fails().says("left no `output`");
    alice
        .run(&format!("sstage fetch 3 job-3 --nodes 'n[1-2]' >&2; cd job-3; {SHOW}"))
        .ok()
        .stdout_is("n1/outputs/f:n1 n2/outputs/f:n2");
    cluster.assert_clean();
}

#[test]
fn a_globs_matches_land_inside_dest() {
    let cluster = Cluster::start();
    let script = "cd $SSTAGE_DIR; mkdir run1 run2; for name in a.pt b.pt c.txt run{1,2}/log; do echo $name >$name; done";
    let job = cluster.alice().sbatch("-w n1 --stage-out='*.pt:r/pt,run*/log:r/logs'", script);
    job.wait().completed().says("r/logs.conflicts/1/n1/log");
    cluster.assert_clean();
    cluster
        .alice()
        .run(&format!("cd r; {SHOW}"))
        .ok()
        .stdout_is("logs.conflicts/1/n1/log:run2/log logs/log:run1/log pt/a.pt:a.pt pt/b.pt:b.pt");
    cluster
        .alice()
        .sbatch("--stage-out='*.ckpt:r'", script)
        .wait()
        .says("left no `*.ckpt`")
        .says("kept/2.0");
}

#[test]
fn results_in_tmp_are_not_swept() {
    let cluster = Cluster::start();
    let script = "mkdir $SSTAGE_DIR/out; echo result >$SSTAGE_DIR/out/f; touch /tmp/litter";
    cluster.alice().sbatch("-w n1 --stage-out=out:/tmp/res", script).wait().completed();
    cluster.assert_clean();
    cluster.alice().run("srun -w n1 true").ok();
    cluster.assert_clean();
    cluster.node("n1").run("ls -A /tmp; cat /tmp/res/f").ok().stdout_is("res\nresult");
}

#[test]
fn a_staged_file_that_the_job_replaced_is_a_result_even_with_its_old_time() {
    let cluster = Cluster::start();
    cluster
        .alice()
        .run(
            "mkdir in; echo old | tee in/{replaced,alone}; echo new >new; touch -r in/replaced new",
        )
        .ok();
    let script = "cp -p new $SSTAGE_DIR/in/replaced";
    cluster
        .alice()
        .sbatch("-w n1 --stage-to-scratch=in --stage-out=out:r", script)
        .wait()
        .says("kept/1.0");
    let kept = "cd /scratch/.sstage/kept/1.0/in";
    cluster.node("n1").eventually(&format!("{kept}; test ! -e alone"));
    cluster.node("n1").run(&format!("{kept}; cat replaced")).ok().stdout_is("new");
    cluster.alice().sbatch("--stage-to-scratch=in --stage-out=in:in", script).wait().completed();
    cluster.alice().run("cat in/replaced").stdout_is("new");
}

#[test]
fn results_get_the_access_of_a_file_written_there_directly() {
    let cluster = Cluster::start();
    cluster
        .alice()
        .run("mkdir team; chgrp data team; chmod 2770 team; setfacl -d -m g::rwx,o::- team")
        .ok();
    let script =
        "make() { mkdir -p $1/sub; echo x >$1/sub/f; }; make team/direct; make $SSTAGE_DIR/out";
    cluster.alice().sbatch("--stage-out=out:team/above/staged", script).wait().completed();
    let access =
        |top: &str| cluster.alice().run(&format!("cd team/{top}; getfacl -R .")).ok().stdout;
    assert_eq!(access("above/staged"), access("direct"));
    cluster.alice().run("stat -c %a team/above{,/staged/sub/f}").stdout_is("2770\n660");

    let private = "umask 077; srun --stage-out=f:own/deep/ sh -c 'echo x >$SSTAGE_DIR/f'";
    cluster.alice().run(private).ok();
    cluster.wait_idle();
    cluster.alice().run("stat -c %a own own/deep own/deep/f | xargs").ok().stdout_is("700 700 600");
}

#[test]
fn a_steps_entry_around_the_jobs_own_replaces_none_of_their_files() {
    let cluster = Cluster::start();
    let script = r#"srun -N1 -w n1 sh -c 'cd $SSTAGE_DIR; mkdir x y; echo job | tee x/f y/f'
        srun -N1 -w n2 --stage-out=all:r:merge sh -c 'cd $SSTAGE_DIR; mkdir -p all/x all/y; echo step | tee all/x/f all/y/f'"#;
    let job = cluster.alice().sbatch("-N2 --stage-out=x:r/x:merge,y:r/y:merge", script);
    job.wait().completed().says("r/x/f is the file from n1").says("r/y/f is the file from n1");
    let all = cluster.alice().run("cat r/{x,y}/f; grep -rh step r*");
    all.ok().stdout_is("job\njob\nstep\nstep");
}

#[test]
fn a_directory_that_another_user_made_for_the_conflicts_is_not_used() {
    let cluster = Cluster::start();
    cluster.root().run("mkdir -m 1777 /pfs/open").ok();
    cluster.user("bob").run("umask 0; mkdir -p /pfs/open/r.conflicts/1").ok();
    let script = "cd $SSTAGE_DIR; mkdir a b; echo a >a/log; echo b >b/log";
    let job = cluster.alice().sbatch("--stage-out=a:/pfs/open/r,b:/pfs/open/r", script);
    job.wait().says("is not your own directory").says("the results stay");
    cluster.root().run("ls -A /pfs/open/r.conflicts/1").ok().stdout_is("");
}

#[test]
fn a_requeued_job_is_told_of_its_earlier_runs_conflicts() {
    let cluster = Cluster::start();
    let script = "cd $SSTAGE_DIR; mkdir a b; test -z \"$SLURM_RESTART_COUNT\" || exit 0
        echo a >a/log; echo b >b/log; echo written; sleep 999";
    let job = cluster.alice().sbatch("--stage-out=a:r,b:r", script);
    job.wait_for("written").requeue().wait().completed().says("are in /pfs/alice/r.conflicts/1");
}
