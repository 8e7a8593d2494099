//! Finding the programs, and downloading them from a local imitation of the release sites.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use axum::http::Uri;
use gpu_driver_lab::{ReleaseSites, ToolSearch, Tools};
use sha2::{Digest, Sha256};

const PROGRAMS: [&str; 6] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "helm"];
const ARCH: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// Each program's content is its name; an archive also holds a neighbour with a similar name.
fn artifact(file: &str) -> Result<Vec<u8>> {
    let Some((program, _)) = file.split_once("-v").filter(|_| file.ends_with(".tar.gz")) else {
        return Ok(file.into());
    };
    let mut archive =
        tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    for name in [format!("{program}ctl"), program.into()] {
        let mut header = tar::Header::new_gnu();
        header.set_size(name.len() as u64);
        archive.append_data(&mut header, format!("linux-{ARCH}/{name}"), name.as_bytes())?;
    }
    Ok(archive.into_inner()?.finish()?)
}

fn checksum(file: &str) -> Result<String> {
    Ok(Sha256::digest(artifact(file)?).iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Answers in the three checksum formats that the projects use.
fn respond(path: &str, corrupt: &str) -> Result<Vec<u8>> {
    let (folder, file) = path.rsplit_once('/').unwrap_or_default();
    if file == "SHA256SUMS" {
        let archive = format!("etcd-{}-linux-{ARCH}.tar.gz", folder.trim_start_matches("/etcd/"));
        Ok(format!("{}  etcd-darwin.zip\n{}  {archive}\n", checksum("other")?, checksum(&archive)?).into())
    } else if let Some(file) = file.strip_suffix(".sha256sum") {
        Ok(format!("{}  {file}\n", checksum(file)?).into())
    } else if let Some(file) = file.strip_suffix(".sha256") {
        Ok(checksum(file)?.into())
    } else {
        artifact(if file == corrupt { "truncated" } else { file })
    }
}

/// A search that can only download, and the count of its requests.
async fn search_with_sites(cache: &Path, corrupt: &'static str) -> Result<(ToolSearch, Arc<AtomicUsize>)> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let base = format!("http://{}", listener.local_addr()?);
    let requests = Arc::new(AtomicUsize::new(0));
    let counter = requests.clone();
    let site = axum::Router::new().fallback(move |uri: Uri| {
        counter.fetch_add(1, Ordering::Relaxed);
        std::future::ready(respond(uri.path(), corrupt).unwrap_or_default())
    });
    tokio::spawn(axum::serve(listener, site).into_future());
    let sites = ReleaseSites {
        kubernetes: format!("{base}/k8s"),
        etcd: format!("{base}/etcd"),
        helm: format!("{base}/helm"),
    };
    Ok((ToolSearch { folder: None, path: Vec::new(), cache: cache.into(), sites }, requests))
}

async fn find(search: &ToolSearch) -> Result<Tools> {
    let search = search.clone();
    tokio::task::spawn_blocking(move || search.find()).await?
}

#[tokio::test]
async fn concurrent_searches_download_each_release_once() -> Result<()> {
    let cache = tempfile::tempdir()?;
    let (search, requests) = search_with_sites(cache.path(), "").await?;
    let (tools, _, _) = tokio::try_join!(find(&search), find(&search), find(&search))?;
    for program in PROGRAMS {
        assert_eq!(fs::read_to_string(tools.path(program))?, program);
    }
    assert_eq!(requests.load(Ordering::Relaxed), 2 * PROGRAMS.len(), "one file and one checksum each");
    Ok(())
}

#[tokio::test]
async fn a_wrong_checksum_is_refused_and_the_next_search_starts_over() -> Result<()> {
    let cache = tempfile::tempdir()?;
    let (corrupt, _) = search_with_sites(cache.path(), "kube-scheduler").await?;
    let error = format!("{:#}", find(&corrupt).await.unwrap_err());
    assert!(
        error.contains("kube-scheduler has checksum") && error.contains("GPU_DRIVER_LAB_TOOLS"),
        "{error}"
    );

    let (sound, _) = search_with_sites(cache.path(), "").await?;
    assert_eq!(fs::read_to_string(find(&sound).await?.path("kube-scheduler"))?, "kube-scheduler");
    Ok(())
}

#[tokio::test]
async fn a_named_folder_wins_over_path_which_wins_over_installing() -> Result<()> {
    let (named, on_path, cache) = (tempfile::tempdir()?, tempfile::tempdir()?, tempfile::tempdir()?);
    for program in PROGRAMS {
        fs::write(named.path().join(program), "")?;
        fs::write(on_path.path().join(program), "")?;
    }
    let (mut search, _) = search_with_sites(cache.path(), "").await?;
    search.path = vec![on_path.path().into()];
    search.folder = Some(named.path().into());
    assert!(find(&search).await?.path("helm").starts_with(named.path()));

    fs::remove_file(named.path().join("etcd"))?;
    assert!(format!("{:#}", find(&search).await.unwrap_err()).contains("etcd is missing"));

    search.folder = None;
    assert!(find(&search).await?.path("helm").starts_with(on_path.path()));

    fs::remove_file(on_path.path().join("etcd"))?;
    assert!(find(&search).await?.path("helm").starts_with(cache.path()), "versions are never mixed");
    Ok(())
}
