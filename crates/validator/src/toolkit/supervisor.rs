//! Keeping the runtime set up for as long as the toolkit's container runs.

use std::convert::Infallible;
use std::ffi::OsString;
use std::time::Duration;

use tokio::process::Command;
use tokio::time::{Instant, sleep_until, timeout_at};
use tracing::{info, warn};

use super::daemon::LONGEST_ABSENCE;
use super::drafts::Drafts;
use super::guard::{Guard, Loss};
use super::programs::Staging;
use super::record::{NOT_SET_UP, Record};
use super::run::Run;
use super::successor;
use super::take_up::{self, Outcome};
use crate::ready::Validations;
use crate::rules::runtime::is_worth_keeping;
use crate::rules::toolkit_options::{Mode, Options};
use crate::settings::variable;
use crate::{Connect, Error, Operand, files};

/// Each restore restarts the runtime, so a fight with another writer must stay slow.
const BETWEEN_RESTORES: Duration = Duration::from_secs(3600);
const RESTORED: &str = "it is set up again at most once an hour, or when the toolkit's pod is deleted";

/// The container toolkit, once its driver is there.
#[derive(Debug)]
pub(crate) struct Toolkit {
    options: Options,
    environment: Vec<(&'static str, OsString)>,
    record: Record,
}

/// One attempt to set the runtime up.
struct Attempt<'a> {
    run: Run,
    drafts: Option<Drafts<'a>>,
}

impl Toolkit {
    pub(crate) fn new(
        validations: Validations<'_>,
        arguments: &[OsString],
        environment: Vec<(&'static str, OsString)>,
    ) -> Result<Self, Error> {
        let arguments: Vec<_> = arguments.iter().map(|it| it.to_string_lossy().into_owned()).collect();
        let options = Options::read(&arguments, variable).map_err(Error::Runtime)?;
        Ok(Self { options, environment, record: Record::of_this_process(validations) })
    }

    /// Runs it until `stop`. The runtime then stays set up, unless the toolkit is being removed from the node.
    pub(crate) async fn supervise(
        &self,
        connect: Connect<'_>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let mut attempt = None;
        tokio::select! {
            biased;
            () = stop => self.record.unready("the toolkit is stopping")?,
            Err(error) = self.keep_set_up(&mut attempt) => return Err(error),
        }
        let (Some(mut attempt), mode) = (attempt, &self.options.mode) else { return Ok(()) };
        if self.options.no_clean_up || is_worth_keeping(mode) && successor::is_expected(mode, connect).await {
            info!("the runtime stays set up");
            attempt.run.kill().await;
            return files::remove(&self.options.pid_file);
        }
        attempt.undo(!is_worth_keeping(mode)).await
    }

    async fn keep_set_up<'a>(&'a self, current: &mut Option<Attempt<'a>>) -> Result<Infallible, Error> {
        let mut next_restore = Instant::now();
        loop {
            let (attempt, outcome) = self.set_up(current).await?;
            let refusal = match outcome {
                Outcome::TakenUp => self.stand_by(attempt, next_restore).await?,
                Outcome::Refused(cause) => {
                    next_restore = Instant::now() + BETWEEN_RESTORES;
                    Some(cause)
                }
            };
            if let Some(cause) = refusal {
                self.record.unready(&format!("{cause}; {RESTORED}"))?;
                // It fails to restart a runtime that does not run, whose service manager tries again anyway.
                attempt.undo(false).await.inspect_err(|error| warn!("{error}")).ok();
                sleep_until(next_restore).await;
            }
            next_restore = Instant::now() + BETWEEN_RESTORES;
            attempt.run.kill().await;
        }
    }

    async fn set_up<'a, 'b>(
        &'a self,
        current: &'b mut Option<Attempt<'a>>,
    ) -> Result<(&'b mut Attempt<'a>, Outcome), Error> {
        self.record.unready(NOT_SET_UP)?;
        let (mut drafts, mut staging) = (None, None);
        if let Mode::Config(places) = &self.options.mode {
            drafts = Some(take_up::prepare(&self.record, places).await?);
            staging = Some(Staging::over(&places.install_dir)?);
        }
        info!("starting {}", Operand::Toolkit.program());
        let run = Run::start(
            Command::new(Operand::Toolkit.program())
                .args(&self.options.arguments)
                .envs(self.environment.iter().cloned())
                .envs(drafts.iter().flat_map(Drafts::variables))
                .env_remove("NO_DAEMON"),
        )?;
        let attempt = current.insert(Attempt { run, drafts });
        attempt.run.until_done().await?;
        staging.map(Staging::publish).transpose()?;
        let outcome = match &attempt.drafts {
            Some(drafts) => take_up::apply(&self.record, drafts).await?,
            None => Outcome::TakenUp,
        };
        Ok((attempt, outcome))
    }

    /// Returns when a lost file is due to be restored, or with a cause when the runtime is gone.
    async fn stand_by(
        &self,
        attempt: &mut Attempt<'_>,
        next_restore: Instant,
    ) -> Result<Option<String>, Error> {
        let guard = Guard::new(&self.options.mode, attempt.drafts.as_ref()).await;
        loop {
            self.record.ready()?;
            let loss = tokio::select! {
                error = attempt.run.ended() => return Err(error),
                loss = guard.until_lost(LONGEST_ABSENCE) => loss?,
            };
            let Loss::File(cause) = loss else { return Ok(Some("containerd has stayed away".into())) };
            self.record.unready(&format!("{cause}; {RESTORED}"))?;
            if timeout_at(next_restore, guard.until_mended()).await.is_err() {
                return Ok(None);
            }
        }
    }
}

impl Attempt<'_> {
    async fn undo(&mut self, keeps_drop_in: bool) -> Result<(), Error> {
        info!("undoing the runtime's configuration");
        self.drafts.as_ref().map(Drafts::copy_main).transpose()?;
        let has_undone = self.run.undoes_its_work().await;
        let Some(drafts) = &self.drafts else { return Ok(()) };
        if !has_undone {
            if keeps_drop_in {
                return Ok(());
            }
            drafts.copy_main()?;
        }
        take_up::revert(drafts, keeps_drop_in).await
    }
}
