//! The device plugin: offers the GPU to the kubelet, and hands it out as a CDI device.

use std::fs::{self, File};
use std::future::poll_fn;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::Request;
use prost::Message;
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};

use crate::{cdi, grpc, setting};

const SOCKETS: &str = "/var/lib/kubelet/device-plugins";
const ENDPOINT: &str = "nvidia-gpu.sock";
const KIND: &str = "k8s.device-plugin.nvidia.com/gpu";
const GPU: &str = "GPU-0";

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn run() -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    ensure!(setting("DEVICE_LIST_STRATEGY")?.contains("cdi-cri"), "devices are not to be passed by CDI");
    // Like the real one, it needs the runtime to have injected the driver, and keeps the driver open.
    let listing = Command::new("nvidia-smi").arg("-L").status().context("run nvidia-smi")?;
    ensure!(listing.success(), "nvidia-smi ended with {listing}");
    let _driver = File::open("/dev/nvidiactl")?;
    cdi::write(KIND, GPU)?;

    let socket = Path::new(SOCKETS).join(ENDPOINT);
    fs::remove_file(&socket).ok();
    let listener = UnixListener::bind(&socket)?;
    // The kubelet connects back before it answers.
    tokio::select! {
        outcome = async { tokio::try_join!(accept(listener), register()) } => outcome.map(drop),
        _ = terminate.recv() => Ok(fs::remove_file(&socket)?),
    }
}

async fn register() -> Result<()> {
    let request = RegisterRequest {
        version: "v1beta1".into(),
        endpoint: ENDPOINT.into(),
        resource_name: "nvidia.com/gpu".into(),
    };
    grpc::call(&Path::new(SOCKETS).join("kubelet.sock"), "/v1beta1.Registration/Register", &request).await?;
    println!("registered with the kubelet");
    Ok(())
}

async fn accept(listener: UnixListener) -> Result<()> {
    loop {
        spawn(serve(listener.accept().await?.0));
    }
}

async fn serve(socket: UnixStream) -> Result<()> {
    let mut connection = h2::server::handshake(socket).await?;
    while let Some((request, responder)) = connection.accept().await.transpose()? {
        spawn(handle(request, responder));
    }
    Ok(())
}

fn spawn(work: impl Future<Output = Result<()>> + Send + 'static) {
    tokio::spawn(async { work.await.inspect_err(|error| eprintln!("{error:#}")) });
}

async fn handle(request: Request<RecvStream>, mut responder: SendResponse<Bytes>) -> Result<()> {
    let (head, mut body) = request.into_parts();
    match head.uri.path().trim_start_matches("/v1beta1.DevicePlugin/") {
        "GetDevicePluginOptions" => {
            grpc::receive::<()>(&mut body).await?;
            grpc::finish(grpc::answer(&mut responder, &())?)
        }
        "ListAndWatch" => {
            let devices = vec![Device { id: GPU.into(), health: "Healthy".into() }];
            let mut stream = grpc::answer(&mut responder, &ListAndWatchResponse { devices })?;
            // The device counts for as long as this answer goes on.
            Ok(poll_fn(|context| stream.poll_reset(context)).await.map(drop)?)
        }
        "Allocate" => {
            let request: AllocateRequest = grpc::receive(&mut body).await?;
            let containers = request.containers.iter().map(allocate).collect();
            grpc::finish(grpc::answer(&mut responder, &AllocateResponse { containers })?)
        }
        other => bail!("the kubelet called {other}"),
    }
}

fn allocate(container: &ContainerRequest) -> ContainerResponse {
    let devices = container.device_ids.iter().map(|id| CdiDevice { name: format!("{KIND}={id}") });
    ContainerResponse { cdi_devices: devices.collect() }
}

// The messages of the kubelet's device plugin API, with the fields that are used here.

#[derive(Message)]
struct RegisterRequest {
    #[prost(string, tag = "1")]
    version: String,
    #[prost(string, tag = "2")]
    endpoint: String,
    #[prost(string, tag = "3")]
    resource_name: String,
}

#[derive(Message)]
struct ListAndWatchResponse {
    #[prost(message, repeated, tag = "1")]
    devices: Vec<Device>,
}

#[derive(Message)]
struct Device {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, tag = "2")]
    health: String,
}

#[derive(Message)]
struct AllocateRequest {
    #[prost(message, repeated, tag = "1")]
    containers: Vec<ContainerRequest>,
}

#[derive(Message)]
struct ContainerRequest {
    #[prost(string, repeated, tag = "1")]
    device_ids: Vec<String>,
}

#[derive(Message)]
struct AllocateResponse {
    #[prost(message, repeated, tag = "1")]
    containers: Vec<ContainerResponse>,
}

#[derive(Message)]
struct ContainerResponse {
    #[prost(message, repeated, tag = "5")]
    cdi_devices: Vec<CdiDevice>,
}

#[derive(Message)]
struct CdiDevice {
    #[prost(string, tag = "1")]
    name: String,
}
