use serde_json::{Value, json};

use crate::Workspace;

const DATA: &str = "mkdir -p data/sub; head -c 3M /dev/zero > data/big; echo 1234 > data/sub/a.log";

fn plan(here: &Workspace, arguments: &str) -> Value {
    here.run(&format!("sstage plan --json {arguments} > plan.json"));
    serde_json::from_slice(&std::fs::read(here.path("plan.json")).unwrap()).unwrap()
}

#[test]
fn a_plan_counts_trees_globs_and_what_archives_unpack_to() {
    let here = Workspace::after(DATA);
    here.run("tar -czf data.tgz data; zip -qr data.zip data");
    for source in ["data", "'data/*'", "--extract data.tgz", "--extract data.zip"] {
        let whole = plan(&here, source);
        assert_eq!(whole["total"]["files"], 2, "{source}");
        assert_eq!(whole["total"]["bytes"], (3 << 20) + 5, "{source}");
        assert_eq!(whole["tmp"], "4M");
        assert_eq!(plan(&here, &format!("--exclude '*.log' {source}"))["total"]["files"], 1);
    }
    assert_eq!(plan(&here, "data data/big")["total"]["files"], 3);
}

#[test]
fn a_plan_says_whether_the_data_fits_this_nodes_scratch() {
    let here = Workspace::after(DATA);
    for (settings, fits, words) in [
        ("root = \"$PWD\"\nreserve = \"0\"", json!(true), "; fits"),
        ("root = \"$PWD\"\nreserve = \"1000T\"", json!(false), "0 B free"),
        ("root = \"$PWD\"\nmax_files = 3", json!(false), "takes 3 files"),
        ("root = \"$PWD/none\"", Value::Null, "no scratch"),
    ] {
        here.run(&format!("cat > sstage.toml <<END\n[scratch]\n{settings}\nEND"));
        assert_eq!(plan(&here, "data")["scratch"]["fits"], fits, "{settings}");
        let text = here.run("sstage plan data");
        assert!(text.contains(words) && text.contains("--tmp=4M"), "{text}");
    }
}

#[test]
fn a_plan_for_what_cannot_be_staged_is_an_error() {
    let here = Workspace::after("seq 999 > text");
    here.fails("sstage plan missing", &["missing", "hint:"]);
    here.fails("sstage plan --extract text", &["text", "not a tar"]);
}

#[test]
fn a_plan_recommends_the_whole_option() {
    let here = Workspace::after(DATA);
    here.run("tar -cf 'a,b.tar' data; sstage pack data set.sqsh");
    let options = |arguments| {
        let options = plan(&here, arguments)["advice"]["options"].clone();
        let options: Vec<String> = serde_json::from_value(options).unwrap();
        options.join(" ").replace(here.run("pwd -P").trim(), "")
    };
    assert_eq!(
        options("data/ --exclude '*.log'"),
        "--stage-to-scratch=/data/ '--stage-exclude=*.log'"
    );
    assert!(options("--extract a,b.tar").contains(r"\,b.tar:data:extract"));
    assert_eq!(options("set.sqsh"), "--stage-to-scratch=/set.sqsh::mount");
}
