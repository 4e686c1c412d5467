//! The socket in a job's scratch by which `sstage sync` reaches its supervisor. Connecting is the
//! whole request, so root reads nothing from the user.

use std::fs::{self, DirBuilder, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use serde::{Deserialize, Serialize};

use crate::Scratch;
use crate::clean::Fetched;
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_site::request::TMP_DIR;
use sstage_state::{Dir, Node, Record};
use sstage_sys::channel::Channel;
use sstage_sys::{Descriptor, path_of};
use sstage_worker::{Timeouts, Unshared, Work, WorkerContext};

const NAME: &str = ".sstage-sync";
const BIND_TIMEOUT: Duration = Duration::from_secs(3);
/// The others wait for the next copy.
const MAX_CALLERS: usize = 512;
/// Within this, a supervisor is back that was killed or has lost its socket.
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_TRIES: u32 = 3;

#[derive(Serialize, Deserialize)]
pub struct Listener {
    socket: Descriptor,
    job_dir: Dir,
}

/// The user gives the socket its name, as that lies in their directory.
#[derive(Serialize, Deserialize)]
pub struct Bind(Listener);

impl Work for Bind {
    type Output = ();

    fn doing(&self) -> String {
        "making the socket for sstage sync".into()
    }

    fn run(self, _: &WorkerContext) -> Result<()> {
        let Listener { socket, job_dir } = &self.0;
        let _ = DirBuilder::new().mode(0o700).create(job_dir.entry(TMP_DIR));
        let path = job_dir.entry(TMP_DIR).join(NAME);
        let _ = fs::remove_file(&path);
        let bound = UnixAddr::new(&path).and_then(|name| socket::bind(socket.as_raw_fd(), &name));
        bound
            .and_then(|()| socket::listen(socket, Backlog::MAXCONN))
            .doing("make the socket for sstage sync")
    }
}

impl Listener {
    pub fn new(node: &Node, record: &Record) -> Result<Self> {
        let job_dir = Scratch::open(&record.scratch_root, &node.config)?.job_dir(record);
        let job_dir = job_dir.ok_or_else(|| Problem::new("the job has no scratch"))?;
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None);
        let socket = Descriptor::from(File::from(socket.doing("make a socket")?));
        let work = Bind(Self { socket: socket.clone(), job_dir: job_dir.clone() });
        sstage_worker::run(
            &record.job.owner()?,
            work,
            Timeouts::total(BIND_TIMEOUT),
            &mut Unshared,
        )?;
        Ok(Self { socket, job_dir })
    }

    pub fn is_there(&self) -> bool {
        self.job_dir.child(TMP_DIR).is_ok_and(|tmp| tmp.has(NAME))
    }

    /// The processes of `uid` and of root that have connected. It waits up to `wait` for the first.
    pub fn accept(&self, uid: u32, wait: Duration) -> Vec<UnixStream> {
        let mut events = [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)];
        let _ = poll(&mut events, PollTimeout::try_from(wait).unwrap_or(PollTimeout::ZERO));
        let Ok(listener) = self.socket.try_clone().map(OwnedFd::from).map(UnixListener::from)
        else {
            return Vec::new();
        };
        let may_ask = |caller: &UnixStream| {
            socket::getsockopt(caller, PeerCredentials).is_ok_and(|peer| [uid, 0].contains(&peer.uid()))
                // One that does not read its answer must not hold the supervisor.
                && caller.set_nonblocking(true).is_ok()
        };
        listener.incoming().take(MAX_CALLERS).map_while(Result::ok).filter(may_ask).collect()
    }
}

/// Has the results in the job's directory `scratch` brought home, and waits for that.
pub fn ask(scratch: &Path) -> Result<Fetched> {
    let tmp = scratch.join(TMP_DIR);
    // A socket's path may be only 107 bytes long.
    let connect = || File::open(&tmp).and_then(|tmp| UnixStream::connect(path_of(&tmp).join(NAME)));
    for _ in 0..MAX_TRIES {
        let began = Instant::now();
        let socket = loop {
            match connect() {
                Ok(socket) => break socket,
                Err(_) if began.elapsed() < PATIENCE => {
                    std::thread::sleep(Duration::from_millis(50))
                }
                Err(error) => {
                    return Err(Problem::io(format_args!("reach sstage through {}", shown(&tmp.join(NAME))), error)
                        .hint("the job needs a --stage-out; if it has one, run this as a step: srun sstage sync"));
                }
            }
        };
        if let Some(answer) = Channel::from(OwnedFd::from(socket)).wait() {
            return answer;
        }
    }
    Err(Problem::new("the process that copies results out was killed")
        .hint("run sstage sync again"))
}
