//! An S3 server inside the cluster. tools/s3-server.sh describes its keys and buckets.

use super::{Builder, quoted};

/// Where tools/conda.sh installs it.
const SEAWEEDFS: &str = "/var/cache/sstage/seaweedfs/bin";

impl Builder {
    /// Starts the server at 127.0.0.1:8333, which nodes with networks of their own cannot reach.
    /// alice's default profile may write there, and her profile `reader` may only read.
    /// /lab then shows the server's program, and not the checkout.
    pub fn with_s3(self) -> Self {
        assert!(std::path::Path::new(SEAWEEDFS).exists(), "run `tools/setup.sh objects` first");
        self.setting("LAB", SEAWEEDFS).setup(&format!(
            r#"WEED=/lab/weed bash -c {script} s3-server.sh /var/lib/s3 >/run/s3.pid
            mkdir -m 700 ~alice/.aws
            printf '[%s]\nendpoint_url = http://127.0.0.1:8333\n' default 'profile reader' >~alice/.aws/config
            printf '[%s]\naws_access_key_id = %s\naws_secret_access_key = %s\n' \
                default writer writer-secret reader reader reader-secret >~alice/.aws/credentials
            chown -R alice: ~alice/.aws"#,
            script = quoted(include_str!("../../../tools/s3-server.sh")),
        ))
    }
}
