//! Keeps the kernel modules that NVIDIA's driver container compiles, so that it need not compile them again.
//!
//! This is `nvidia-validator build-cache`. The image's entry point stays as it is: bash reads `hook.sh` before it, which
//! wraps the functions that fetch and compile, and calls the [`Command`]s here.
//!
//! The program that uses this crate chooses the TLS library, with features of `kube`.

mod archive;
mod attempt;
mod build;
mod digest;
mod environment;
mod key;
mod lookup;
mod outcome;
mod script;
mod share;
mod start;
mod state;
mod store;
mod tools;

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;

use gpu_driver_model::build::{DIRECTORY, PORT};
use kube::Client;

use crate::outcome::Doing;
pub use crate::outcome::{Error, Outcome};
use crate::store::Store;

/// What to do.
#[derive(Debug, clap::Subcommand)]
#[non_exhaustive]
pub enum Command {
    /// Put the hook beside the launcher
    Install {
        /// Where the launcher is
        directory: PathBuf,
    },
    /// Run a driver image's entry point only as far as the modules are built, and keep them
    Build {
        /// The entry point and its arguments
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Serve the node's cache to other nodes, for as long as it has what this pod has built
    Serve {
        /// The address to listen on
        #[arg(long, env = "POD_IP")]
        address: IpAddr,
        /// The port
        #[arg(long, default_value_t = PORT)]
        port: u16,
    },
    /// Empty the node's cache
    Purge,
    /// For the hook: fail unless the cache can serve this entry point, whose functions come on standard input
    Begin {
        /// The entry point
        script: PathBuf,
    },
    /// For the hook: the same in a build, which also fails if there is nothing to compile
    BeginBuild {
        /// The entry point
        script: PathBuf,
        /// Its subcommand
        subcommand: String,
    },
    /// For the hook: fail unless the cache has the modules, or can fetch them
    Find,
    /// For the hook: put the modules that were found in their places
    Unpack,
    /// For the hook: report the start on the node, and bring the cache up to date once the driver is ready
    Attend,
}

/// Carries out a command. Only [`Command::Attend`] calls `connect`.
pub async fn run(command: &Command, connect: impl Fn() -> Result<Client, String>) -> Result<Outcome, Error> {
    let store = Store::at(DIRECTORY.as_ref());
    let answer = |is_yes| if is_yes { Outcome::Yes } else { Outcome::No };
    let done = |()| Outcome::Yes;
    match command {
        Command::Install { directory } => tools::install(directory).doing("write the hook").map(done),
        Command::Build { command } => build::run(&store, command),
        Command::Serve { address, port } => share::serve(store, (*address, *port).into()).await.map(done),
        Command::Purge => store::purge(DIRECTORY.as_ref()).doing("empty the cache").map(done),
        Command::Begin { script } => start::begin(script).map(answer),
        Command::BeginBuild { script, subcommand } => {
            build::begin(&store, script, subcommand).await.map(answer)
        }
        Command::Find => start::find(&store).await.map(answer),
        Command::Unpack => start::unpack(&store).map(done),
        Command::Attend => start::attend(&store, connect).await.map(done),
    }
}
