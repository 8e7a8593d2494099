//! `observe`, which the operator runs for its `--observe`, and whose output it logs.

use std::io::{self, Write};

use anyhow::Result;
use gpu_driver_decide::Site;
use gpu_driver_plugin::{TakeoverWatch, harmless};
use kube::Client;

use crate::screen::Screen;

/// Shows what taking over would do, and again whenever that changes. The operator's variables are this
/// program's too. It ends with standard input, so that it never outlives the operator.
pub(crate) async fn observe(client: &Client, namespace: &str, mut screen: Screen) -> Result<()> {
    let variable = |name: &str| std::env::var(name).unwrap_or_default().trim().into();
    let mut watch = TakeoverWatch::new(client, Site::from_environment(namespace, variable));
    std::thread::spawn(|| {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0)
    });
    loop {
        match watch.next().await {
            Ok(takeover) => screen.update(&takeover)?,
            Err(error) => writeln!(io::stderr(), "{}", harmless(&error.to_string()))?,
        }
    }
}
