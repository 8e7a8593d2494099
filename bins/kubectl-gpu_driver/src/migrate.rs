//! `migrate`, in either direction.

use std::fs::File;

use anyhow::{Context, Result};
use gpu_driver_plugin::{self as plugin, Manifest, MigrateOptions, MigrationTask};
use kube::Client;

use crate::arguments::{Arguments, Migrate};
use crate::screen::{self, Screen};

/// Returns false if a check fails, or if something is in the way back.
pub(crate) async fn migrate(
    client: &Client,
    arguments: &Arguments,
    flags: &Migrate,
    mut screen: Screen,
) -> Result<bool> {
    let namespace = arguments.namespace.as_deref();
    let options = options(arguments, flags)?;
    if let Some(task) = flags.task {
        let manifest = match task {
            MigrationTask::Adopt => Manifest::read("standard input", std::io::stdin().lock())?,
            _ => Manifest::default(),
        };
        return screen
            .show(&plugin::run_migration_task(client, namespace, task, &options, &manifest).await?)
            .map(|()| true);
    }
    if flags.check {
        let check = match flags.back {
            true => plugin::check_way_back(client, namespace).await?,
            false => plugin::check_migration(client, namespace).await?,
        };
        return screen.show(&check).map(|()| check.done);
    }
    if flags.back {
        let way_back = plugin::way_back(client, namespace, &options).await?;
        return match flags.script {
            true => screen::write(&way_back.script()).map(|()| true),
            false => screen.show(&way_back).map(|()| way_back.obstacles.is_empty()),
        };
    }
    let migration = plugin::migrate(client, namespace, &options).await?;
    if flags.script { screen::write(&migration.script()) } else { screen.show(&migration) }.map(|()| true)
}

fn options(arguments: &Arguments, flags: &Migrate) -> Result<MigrateOptions> {
    let mut options = MigrateOptions::default();
    options.repository.clone_from(&flags.repository);
    options.chart.clone_from(&flags.chart);
    options.chart_version.clone_from(&flags.chart_version);
    options.release.clone_from(&flags.release);
    options.kubeconfig = arguments.kubeconfig.as_ref().map(|path| path.display().to_string());
    options.lifts_cordons = flags.lift_cordons.as_deref() == Some("yes");
    options.context.clone_from(&arguments.context);
    if let Some(path) = &flags.values {
        let name = path.display().to_string();
        let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
        options.values = Some(plugin::read_values(&name, file)?);
    }
    Ok(options)
}
