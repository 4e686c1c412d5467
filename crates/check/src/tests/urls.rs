//! Results that go to a URL. The rule that asks servers is tested in a cluster, which has its own network.

use super::Lab;

const STAGE_OUT: &str = "sbatch --stage-out=out:s3://runs/a --wrap=true";

fn lab() -> Lab {
    let config = r#"
        checks.unreachable-url = "off"
        volume = [{ path = "s3://data", kind = "dataset" }, { path = "s3://data/inbox", kind = "object" }]
    "#;
    Lab { config: config.into(), ..Lab::new() }
}

#[test]
fn results_may_not_go_to_a_bucket_of_datasets() {
    let case = ("sbatch --stage-out=out:s3://data/mine --wrap=true", "lies in s3://data,");
    lab().finds("error", "url-on-dataset", &[case]);
    lab().is_silent(&[
        "sbatch --stage-out=out:s3://data/inbox/mine --wrap=true",
        "sbatch --stage-out=out:s3://data2/mine --wrap=true",
        "sbatch --stage-to-scratch=s3://data/set --wrap=true",
    ]);
}

#[test]
fn keys_for_results_must_be_in_a_file() {
    let lab = lab().with("AWS_SECRET_ACCESS_KEY", "hush");
    lab.finds("error", "keys-in-variables", &[(STAGE_OUT, "~/.aws/credentials")]);
    assert!(!lab.says(STAGE_OUT).contains("hush"));
    lab.is_silent(&[
        "sbatch --stage-to-scratch=s3://runs/a --wrap=true",
        "sbatch --stage-out=out:gs://runs/a --wrap=true",
    ]);
    lab.write("@/pfs/home/.aws/credentials", "[other]\naws_secret_access_key = hush\n");
    lab.finds("error", "keys-in-variables", &[(STAGE_OUT, "~/.aws/credentials")]);
    lab.write("@/pfs/home/.aws/credentials", "[default]\naws_secret_access_key = hush\n");
    lab.is_silent(&[STAGE_OUT]);

    let to_google = "sbatch --stage-out=out:gs://runs/a --wrap=true";
    let lab = lab.with("GOOGLE_OAUTH_ACCESS_TOKEN", "hush");
    lab.finds("error", "keys-in-variables", &[(to_google, "application-default login")]);
    lab.write("@/pfs/home/.config/gcloud/application_default_credentials.json", "{}");
    lab.is_silent(&[to_google]);
}

#[test]
fn the_saved_key_must_be_of_the_same_azure_account() {
    let to_azure = "sbatch --stage-out=out:az://runs/a --wrap=true";
    let lab = lab().with("AZURE_STORAGE_CONNECTION_STRING", "AccountName=one;AccountKey=hush");
    lab.write("@/pfs/home/.azure/config", "[storage]\naccount = two\nkey = hush\n");
    lab.finds("error", "keys-in-variables", &[(to_azure, "~/.azure/config")]);
    lab.write("@/pfs/home/.azure/config", "[storage]\naccount = one\nkey = hush\n");
    lab.is_silent(&[to_azure]);
}
