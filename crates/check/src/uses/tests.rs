use super::*;
use sstage_site::submission::Word;

fn written(line: &str) -> String {
    let words: Vec<_> = line.split(' ').map(Word::from).collect();
    let uses =
        of_command(unwrapped(&words)).into_iter().filter(|found| found.purpose != Purpose::Read);
    uses.map(|found| found.path).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_tool_writes_w_and_only_reads_r() {
    for line in [
        "python t.py --model_name_or_path /r --output-dir=/w --resume_from_checkpoint /r --save_steps 5",
        "pretrain --load /r --data-path 0.5 /r --save /w --save-interval 100",
        "fit --trainer.default_root_dir /w --ckpt_path /r",
        "t.py --config-path /r ++exp_manager.exp_dir='/w' exp_manager.resume_from_checkpoint=/r",
        "t.py hydra.run.dir=/w data.dir=/r",
        "t.py --checkpoint /r --checkpoint_dir /r --ckpt-dir /r --model_dir /r --cache_dir /r -o /r --output /w",
        "t.py --save --data /r --output s3://b/r --save true --project /r project=/w",
        "env A=1 timeout 5m cp -r /r /r /w",
        "cp -rt /w /r /r",
        "rsync -a /r/ /w --exclude /r",
        "ln -s /r /w",
        "tar xf /r -C /w",
        "tar -C /r -czf /w .",
        "tar --extract --file=/r --directory=/w",
        "unzip -q /r -d /w",
        "touch -r /r /w",
        "tee -a /w",
        "t.py --output_dir /r --save /r --output-dir=/w --save none",
        "t.py --output_dir /w --launcher srun",
        "cp /r /r/docker /r /w",
    ] {
        assert_eq!(written(line), "/w", "{line}");
    }
    assert_eq!(written("mv /a /b"), "/a /b");
    assert_eq!(written("t.py hydra.run.dir=/w/${a.b}/c"), Word::starting_with("/w/").as_str());
}

#[test]
fn text_and_other_containers_write_nothing() {
    for line in [
        "echo --save /r",
        "grep -o x /r",
        "ln -s /r",
        "rsync /r host:/r",
        "mpirun apptainer exec -B /a:/r i.sif t --save /r",
    ] {
        assert_eq!(written(line), "", "{line}");
    }
}
