//! Gives `reqsign` the files, the network and the programs that it gets credentials from.

use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use reqsign_core::{CommandExecute, CommandOutput, Context, Error, FileRead, HttpSend, StaticEnv};

use crate::environment::variable;
use crate::failure::Failure;
use crate::network::{self, Progress};
use crate::retry::retried;
use sstage_base::message::{Problem, shown};
use sstage_files::walk::lock;
use sstage_sys::command;

const TIME_FOR_PROGRAM: Duration = Duration::from_secs(60);

/// It keeps its last failure, as the library passes on only words of its own.
#[derive(Clone, Debug, Default)]
pub struct System(Arc<Mutex<Option<Failure>>>);

impl System {
    pub fn context(&self, profile: &str, region: &str) -> Context {
        let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let set = names.filter_map(|name| Some((name.clone(), variable(&name)?)));
        let chosen = [("AWS_PROFILE".into(), profile.into()), ("AWS_REGION".into(), region.into())];
        Context::new()
            .with_env(StaticEnv {
                home_dir: std::env::home_dir(),
                envs: set.chain(chosen).collect(),
            })
            .with_file_read(self.clone())
            .with_http_send(self.clone())
            .with_command_execute(self.clone())
            .with_crypto(reqsign_crypto_rustcrypto::RustCryptoProvider)
    }

    pub fn take_failure(&self) -> Option<Failure> {
        lock(&self.0).take()
    }

    fn keep(&self, failure: impl Into<Failure>) -> Error {
        *lock(&self.0) = Some(failure.into());
        Error::unexpected("it failed")
    }
}

impl FileRead for System {
    async fn file_read(&self, path: &str) -> reqsign_core::Result<Vec<u8>> {
        std::fs::read(path)
            .map_err(|error| Error::unexpected("cannot read a file").with_source(error))
    }
}

impl HttpSend for System {
    async fn http_send(
        &self,
        request: http::Request<Bytes>,
    ) -> reqsign_core::Result<http::Response<Bytes>> {
        let send = || async {
            let (parts, body) = request.clone().into_parts();
            let request = network::request(parts, body.into())?;
            let (parts, body) = network::send_direct(request, Progress::new()).await?.into_parts();
            Ok(http::Response::from_parts(parts, body.bytes(1 << 20).await?))
        };
        retried(send).await.map_err(|failure| self.keep(failure))
    }
}

impl CommandExecute for System {
    async fn command_execute(
        &self,
        program: &str,
        arguments: &[&str],
    ) -> reqsign_core::Result<CommandOutput> {
        let ran = command::run(Command::new(program).args(arguments), &[], TIME_FOR_PROGRAM);
        let fix = "run the profile's credential_process by hand to see why";
        // Its errno is not the object's, and what it prints may hold a key.
        let output = ran.map_err(|problem| self.keep(Problem::new(problem.cause).hint(fix)))?;
        if !output.status.success() {
            let cause = format!("{} failed ({})", shown(program), output.status);
            return Err(self.keep(Problem::new(cause).hint(fix)));
        }
        Ok(CommandOutput { status: 0, stdout: output.stdout, stderr: Vec::new() })
    }
}
