use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::JobOption::{PruneCheckpoints, StageExclude, StageOut as Out, StageToScratch};
use super::*;

fn parse(given: &[(JobOption, &str)]) -> Result<Request> {
    let given: Vec<_> = given.iter().map(|(option, value)| (*option, value.into())).collect();
    Request::from_options(&given, &place())
}

fn place() -> Place {
    Place { work_dir: "/work/100%j".into(), home: Some("/home/alice".into()) }
}

fn fields(name: Option<&str>) -> Fields {
    let names = name.map(|name| JobNames {
        name: name.into(),
        array_job: Some(sstage_base::JobId(40)),
        array_task: Some(2),
    });
    Fields { job: sstage_base::JobId(42), user: "alice".into(), node: "n1".into(), names }
}

fn staged(value: &str) -> Vec<String> {
    let items = parse(&[(StageToScratch, value)]).unwrap().items(&fields(Some("fit"))).unwrap();
    items.iter().map(|item| format!("{} {}", shown(&*item.source), item.dest)).collect()
}

fn refusal(option: JobOption, value: &str) -> String {
    parse(&[(option, value)]).unwrap_err().as_error()
}

#[test]
fn dest_defaults_to_the_last_name_and_repeats_merge() {
    assert_eq!(staged("/d/a/,/d//a,/d/b:x/y/,"), ["/d/a a", "/d/b x/y"]);
    assert_eq!(staged("/d/*.tar::extract,/d/a.zip::extract"), ["/d/*.tar .", "/d/a.zip ."]);
}

#[test]
fn relative_paths_start_in_the_working_directory_whatever_its_name() {
    assert_eq!(staged("./a,~/b,."), ["/work/100%j/a a", "/home/alice/b b", "/work/100%j 100%j"]);
}

#[test]
fn a_path_inside_scratch_may_start_with_its_variable() {
    for (option, written, meant) in [
        (Out, "$SSTAGE_DIR/out:res", "out:res"),
        (Out, "${SSTAGE_DIR}/*.pt:res,${SLURM_TMPDIR}/a/:b", "*.pt:res,a/:b"),
        (Out, "$SLURM_TMPDIR:res", ".:res"),
        (StageToScratch, "/a:$SSTAGE_DIR/in/,/b:${SSTAGE_DIR}/", "/a:in/,/b:."),
    ] {
        assert_eq!(parse(&[(option, written)]).unwrap(), parse(&[(option, meant)]).unwrap());
    }
    assert_eq!(staged("/a:$SSTAGE_DIRS/a"), ["/a $SSTAGE_DIRS/a"]);
}

#[test]
fn a_backslash_protects_separators() {
    assert_eq!(staged(r"/d/a\,b\:c"), ["/d/a,b:c a,b:c"]);
}

#[test]
fn patterns_expand_as_in_output() {
    assert_eq!(staged("/%u/%N/%x/%A_%3a/%%j%z:%j"), ["/alice/n1/fit/40_002/%j%z 42"]);
}

#[test]
fn entries_that_need_the_job_name_wait_for_it_and_it_cannot_escape() {
    let request = parse(&[(StageToScratch, "/a,/b:%x")]).unwrap();
    assert_eq!(request.items(&fields(None)).unwrap().len(), 1);
    assert!(request.items(&fields(Some("../../etc"))).unwrap_err().cause.contains("holds `..`"));
}

#[test]
fn mistakes_are_refused_with_cause_and_fix() {
    for (option, value, cause) in [
        (StageToScratch, "/a:/abs", "is absolute"),
        (StageToScratch, "/a:x/../../y", "holds `..`"),
        (StageToScratch, "/a/x,/b/x", "collide"),
        (StageToScratch, "/a:x,/b:x/y", "collide"),
        (StageToScratch, "/a:.tmp", "TMPDIR"),
        (StageToScratch, "ftp://host/a", "unknown scheme"),
        (StageToScratch, "s3:/bucket/a", "only `s3:/`"),
        (StageToScratch, "/a::fast", "not a flag"),
        (StageToScratch, "/a.tar:extract", "where DEST belongs"),
        (StageToScratch, "/a.tar:extract+nested", "where DEST belongs"),
        (StageToScratch, "/a.tar::nested", "for archives that are unpacked"),
        (StageToScratch, "/a.tar::subdirs+cache", "for archives that are unpacked"),
        (StageToScratch, "/a::cache+nocache", "contradict"),
        (StageToScratch, "", "empty"),
        (StageToScratch, "/", "no last name"),
        (StageExclude, "*.log", "nothing to apply to"),
        (StageToScratch, "/a.tar::extract+follow", "stay links"),
        (Out, "**/*.pt:/o", "** cannot pick results"),
        (Out, "results", "number of fields"),
        (Out, "../x:/pfs/x", "holds `..`"),
        (PruneCheckpoints, "/ckpt:0", "1 or more"),
    ] {
        let message = refusal(option, value);
        assert!(message.contains(cause) && message.contains("\nhint: "), "{message}");
    }
}

#[test]
fn requests_past_the_limits_are_refused() {
    let many: Vec<String> = (0..=MAX_ENTRIES).map(|n| format!("/d/{n}")).collect();
    assert!(refusal(StageToScratch, &many.join(",")).contains("limit is 500"));
    assert_eq!(staged(&many[1..].join(",")).len(), MAX_ENTRIES);
    assert!(Request::receive(&vec![b' '; MAX_BYTES + 1]).unwrap_err().cause.contains("limit"));
}

#[test]
fn excludes_keep_their_braces() {
    let request = parse(&[(StageExclude, "*.{a,b},.git"), (StageToScratch, "/a")]).unwrap();
    assert_eq!(request.stage[0].exclude, ["*.{a,b}".into(), ".git".into()]);
}

#[test]
fn each_of_several_nodes_has_its_own_output_unless_told_otherwise() {
    let request = parse(&[(Out, "a:/o,b:/o/%N-b,c:/o:merge")]).unwrap();
    let dests = |several| -> Vec<_> {
        request.outputs(&fields(None), several).unwrap().into_iter().map(|o| o.dest).collect()
    };
    assert_eq!(dests(true), ["/o/n1", "/o/n1-b", "/o"].map(PathBuf::from));
    assert_eq!(dests(false), ["/o", "/o/n1-b", "/o"].map(PathBuf::from));
}

#[test]
fn any_bytes_travel_whole() {
    let source = OsStr::from_bytes(b"/d/\xff\n%%41\"");
    let request = Request::from_options(&[(StageToScratch, source.into())], &place()).unwrap();
    assert_eq!(Request::receive(request.encode().as_bytes()).unwrap(), request);
}

#[test]
fn a_forged_or_newer_request_is_refused() {
    for (text, cause) in [
        (r#"{"version":1,"stage":[{"source":"/a","dest":"../x"}]}"#, "holds `..`"),
        (r#"{"version":1,"stage":[{"source":"a","dest":"x"}]}"#, "not an absolute path"),
        (r#"{"version":1,"prune":[{"dir":"/a","keep":0}]}"#, "damaged"),
        (r#"{"version":3}"#, "version 3"),
        (r#"{"version":2,"needs":["stage-out-glob","teleport"]}"#, "needs `teleport`, which this"),
        (r#"{"version":3,"needs":["beam","teleport"],"stage":7}"#, "needs `beam` and `teleport`,"),
    ] {
        assert!(Request::receive(text.as_bytes()).unwrap_err().cause.contains(cause), "{text}");
    }
}

#[test]
fn what_the_first_release_does_alike_is_written_as_version_1() {
    for (option, value) in [
        (StageToScratch, "/d/set,/d/other/,/d/a.h5:in/a.h5"),
        (StageToScratch, "/d/set/:in/,.:code/"),
        (StageToScratch, "/d/a.h5:./"),
        (StageToScratch, "/d/*.h5:in/,/d/a.tar:in/:extract"),
        (Out, "out:/o,model.pt:/o:merge"),
        (Out, "out/:/o/,.:/all/"),
        (Out, "out:/o[1]"),
    ] {
        let request = Request { umask: Some(0o77), ..parse(&[(option, value)]).unwrap() };
        assert!(request.of_a_step().encode().starts_with(r#"{"version":1,"stage":"#), "{value}");
    }
}

#[test]
fn what_it_would_get_wrong_is_version_2_and_names_the_feature() {
    for (option, value, feature) in [
        (StageToScratch, "/d/a.h5:in/", "stage-file-into-directory"),
        (Out, "model.pt:/o/", "stage-out-file-into-directory"),
        (Out, "*.pt:/o", "stage-out-glob"),
        (StageToScratch, "/d/dvc::follow", "follow"),
        (StageToScratch, "/d/*.tar::extract+subdirs", "subdirs"),
        (StageToScratch, "/d/a.tar::extract+nested", "nested"),
        (StageToScratch, "/d/s-{0..9}.tar", "glob-tree-or-range"),
        (Out, r"run-{a\,b}/:/o/", "stage-out-glob"),
    ] {
        let step = parse(&[(option, value)]).unwrap();
        let mut job = parse(&[(StageToScratch, "/d/set")]).unwrap();
        job.merge(step.clone()).unwrap();
        for request in [step, job] {
            let text = request.encode();
            assert!(
                text.starts_with(&format!(r#"{{"version":2,"needs":["{feature}"],"#)),
                "{text}"
            );
            assert_eq!(Request::receive(text.as_bytes()).unwrap(), request);
        }
    }
}

#[test]
fn two_queries_that_look_like_signatures_stay_apart() {
    let request =
        parse(&[(StageToScratch, "https://h/get?token=A:a,https://h/get?token=B:b")]).unwrap();
    let query_of = |entry: &Stage| request.queries[entry.query.as_ref().unwrap()].clone();
    assert_eq!(request.stage.iter().map(query_of).collect::<Vec<_>>(), ["token=A", "token=B"]);
}

#[test]
fn keys_in_a_buckets_url_are_refused_and_not_shown() {
    for (option, value) in [
        (StageToScratch, "s3://key:secret@bucket/a"),
        (StageToScratch, "az://c/a?se=2030-01-01T00:00:00Z&sig=secret"),
        (Out, "out:az://c/a?se=2030-01-01T00:00Z&sig=secret"),
    ] {
        let said = refusal(option, value);
        assert!(said.contains("holds a signature") && !said.contains("secret"), "{said}");
    }
}

#[test]
fn fields_cannot_make_a_small_request_huge() {
    let entries: Vec<String> = (0..500).map(|n| format!("%x-{n}:/pfs/%u/%x/%x-%j/{n}")).collect();
    assert!(parse(&[(Out, &entries.join(","))]).is_ok());
    let refused = parse(&[(StageToScratch, &format!("/{}:a", "%x".repeat(5000)))]).unwrap_err();
    assert!(refused.to_string().contains("over 4 MiB"), "{refused}");

    let mut forged = parse(&[(StageToScratch, &format!("/{}:a", "%x".repeat(500)))]).unwrap();
    forged.names = fields(Some(&"n".repeat(40_000))).names;
    assert!(forged.validate().is_err());
}
