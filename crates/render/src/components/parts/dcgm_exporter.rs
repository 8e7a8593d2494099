//! The exporter of GPU metrics, with its Service and ServiceMonitor.

use gpu_driver_api::keys::deploy;
use gpu_driver_api::{DcgmExporter, FieldError, GpuClusterSpec};
use k8s_openapi::api::core::v1::{HTTPGetAction, Probe};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::Companion;
use crate::access::{READ, rule};
use crate::companion::DRA;
use crate::components::Objects;
use crate::components::claims::Claim;
use crate::components::context::{Context, Gpus, Identity};
use crate::components::parts::dcgm;
use crate::components::policy::Policy;
use crate::components::service::Endpoint;
use crate::fields::{HostPath, annotations, one_of};
use crate::pod::{Container, Mount, NODE_NAME, Pod};
use crate::program::{Program, image, program};

pub(crate) const IN_POLICY: Identity = Identity {
    name: "dcgmExporter",
    state: "state-dcgm-exporter",
    deploy_label: Some(deploy::DCGM_EXPORTER),
    gpus: Gpus::FromToolkit,
};
pub(crate) const IN_GPU_CLUSTER: Identity =
    Identity { deploy_label: Some(deploy::DCGM_EXPORTER_DRA), gpus: Gpus::FromClaim, ..IN_POLICY };
const PATH: &str = "spec.dcgmExporter";
const NAME: &str = "nvidia-dcgm-exporter";
const DRA_NAME: &str = "nvidia-dcgm-exporter-dra";
const PORT: i32 = 9400;
const CLAIM: Claim = Claim::all_gpus("nvidia-dcgm-exporter-admin");
const METRICS_KEY: &str = "dcgm-metrics.csv";
const ENGINE: &str = "DCGM_REMOTE_HOSTENGINE_INFO";
const POD_LABELS: &str = "DCGM_EXPORTER_KUBERNETES_ENABLE_POD_LABELS";
const POD_UID: &str = "DCGM_EXPORTER_KUBERNETES_ENABLE_POD_UID";

pub(crate) fn config_map(section: &DcgmExporter) -> Option<&str> {
    section.config.as_ref()?.name.as_deref().filter(|name| !name.is_empty())
}

pub(crate) fn in_policy(context: &Context, policy: &Policy) -> Result<Objects, FieldError> {
    let exporter = Exporter::read(context, NAME, &policy.spec.dcgm_exporter)?;
    let mut pod = Pod::new(NAME, NAME);
    let main = exporter.container(&mut pod, policy.has_dcgm.then_some(dcgm::NAME))?;
    policy.give_gpus(context, &mut pod, &[NAME])?;
    pod.init_containers.push(policy.toolkit_wait(context)?);
    pod.containers.push(main);

    let (section, env) = (&exporter.section, &exporter.program.env);
    let is_true = |name| env.get(name).is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let reads_pods = [section.enable_pod_labels, section.enable_pod_uid].contains(&Some(true))
        || is_true(POD_LABELS)
        || is_true(POD_UID);
    let reads_config_map =
        env.get("DCGM_EXPORTER_CONFIGMAP_DATA").is_some_and(|it| !["", "none"].contains(&it));
    pod.spec.automount_service_account_token = Some(reads_pods || reads_config_map);

    let mut account = context.account(NAME).role(NAME, vec![rule("", "configmaps", "get list")]);
    if reads_pods {
        account = account.cluster_role("nvidia-dcgm-exporter-read-pods", vec![rule("", "pods", READ)]);
    }
    Ok(Objects::new(context.daemon_set(pod)?, [account.into_objects(), exporter.services()?].concat()))
}

pub(crate) fn in_gpu_cluster(context: &Context, spec: &GpuClusterSpec) -> Result<Objects, FieldError> {
    let exporter = Exporter::read(context, DRA_NAME, &spec.dcgm_exporter)?;
    let mut pod = Pod::new(DRA_NAME, DRA_NAME);
    let main = exporter.container(&mut pod, dcgm::is_on_in_gpu_cluster(spec).then_some(dcgm::DRA_NAME))?;
    CLAIM.give_to(&mut pod);
    pod.containers.push(main.env("KUBERNETES_ENABLE_DRA", "true").claim(CLAIM.name));
    pod.spec.automount_service_account_token = Some(true);

    let account = context
        .account(DRA_NAME)
        .role(DRA_NAME, vec![rule(DRA, "resourceclaims", READ), rule("", "configmaps", "get list")])
        .cluster_role(
            "nvidia-dcgm-exporter-dra-read-pods",
            vec![rule("", "pods", READ), rule(DRA, "resourceslices", READ)],
        );
    let companions = [account.into_objects(), vec![CLAIM.template(context)?], exporter.services()?].concat();
    Ok(Objects::new(context.daemon_set(pod)?, companions))
}

/// What the exporter is under both kinds of resource.
struct Exporter<'a> {
    context: &'a Context<'a>,
    name: &'static str,
    section: DcgmExporter,
    program: Program,
    port: i32,
}

impl<'a> Exporter<'a> {
    fn read(
        context: &'a Context<'a>,
        name: &'static str,
        section: &Option<DcgmExporter>,
    ) -> Result<Self, FieldError> {
        let section = section.clone().unwrap_or_default();
        let mut program = program!(PATH, section)?;
        // A DCGM on `localhost` is the host's, which only the host's network reaches.
        let engine =
            program.env.get(ENGINE).map(|address| address.split_once(':').map_or(address, |(host, _)| host));
        program.host_network |= matches!(engine, Some("localhost" | "127.0.0.1"));
        let port = program.env.port(PATH, "DCGM_EXPORTER_LISTEN")?.unwrap_or(PORT);
        Ok(Self { context, name, section, program, port })
    }

    /// `engine` is the Service of DCGM, if that runs on its own.
    fn container(&self, pod: &mut Pod, engine: Option<&str>) -> Result<Container, FieldError> {
        let Self { context, section, program, .. } = self;
        let (image, kubelet_dir) =
            (image!(PATH, section, context.site(), dcgm_exporter)?, context.kubelet_dir()?);
        let [has_labels, has_uid, has_host_pid] =
            [section.enable_pod_labels, section.enable_pod_uid, section.host_pid].map(|it| it == Some(true));
        let allowed_labels =
            section.pod_label_allowlist_regex.as_ref().map(|all| all.join(",")).filter(|it| !it.is_empty());
        let engine =
            engine.filter(|_| program.env.get(ENGINE).is_none()).map(|name| format!("{name}:{}", dcgm::PORT));

        pod.runs(Some(&image), program);
        pod.depends_on("kubeletDir", kubelet_dir.custom());
        pod.depends_on("remoteEngine", engine.is_some());
        pod.depends_on("podLabels", has_labels);
        pod.depends_on("podUid", has_uid);
        pod.depends_on("allowedLabels", &allowed_labels);
        pod.depends_on("hostPid", has_host_pid);
        pod.spec.host_pid = has_host_pid.then_some(true);
        pod.annotations = annotations("spec.dcgmExporter.annotations", &section.annotations)?;
        pod.annotations
            .retain(|key, _| !context.shared.daemon_sets.annotations.iter().any(|all| all.contains_key(key)));

        let mut main = Container::new(self.name, &image.reference, program)
            .port("metrics", self.port)
            .env("DCGM_EXPORTER_LISTEN", &format!(":{PORT}"))
            .env("DCGM_EXPORTER_KUBERNETES", "true")
            .env("DCGM_EXPORTER_COLLECTORS", "/etc/dcgm-exporter/dcp-metrics-included.csv")
            .env_from("NODE_NAME", NODE_NAME)
            .env_if_some(ENGINE, engine.as_deref())
            .flag(POD_LABELS, has_labels)
            .flag(POD_UID, has_uid)
            .env_if_some("DCGM_EXPORTER_KUBERNETES_POD_LABEL_ALLOWLIST_REGEX", allowed_labels.as_deref())
            .mount(
                Mount::host("pod-gpu-resources", &kubelet_dir.join("pod-resources"))
                    .at("/var/lib/kubelet/pod-resources")
                    .read_only(),
            );
        if let Some(name) = config_map(section) {
            let content = context.config_map("spec.dcgmExporter.config.name", name, METRICS_KEY)?;
            pod.depends_on("metrics", [name, &content.fingerprint]);
            let file = format!("/etc/dcgm-exporter/{METRICS_KEY}");
            let mount = Mount::config_map("metrics-config", name, &file).only(&[(METRICS_KEY, METRICS_KEY)]);
            main = main.env("DCGM_EXPORTER_COLLECTORS", &file).mount(mount.sub_path(METRICS_KEY).read_only());
        }
        if let Some(jobs) = section.hpc_job_mapping.as_ref().filter(|it| it.enabled == Some(true)) {
            let field = "spec.dcgmExporter.hpcJobMapping.directory";
            let directory =
                HostPath::read(field, &jobs.directory, "/var/lib/dcgm-exporter/job-mapping")?.path;
            pod.depends_on("jobMapping", &directory);
            main = main
                .env("DCGM_HPC_JOB_MAPPING_DIR", &directory)
                .mount(Mount::host("hpc-job-mapping", &directory).created().read_only());
        }
        Ok(dcgm::probed(main, &self.probe()))
    }

    fn probe(&self) -> Probe {
        // That file turns on TLS or a password, and the kubelet has neither.
        if self.program.env.get("DCGM_EXPORTER_WEB_CONFIG_FILE").is_some_and(|file| !file.is_empty()) {
            return dcgm::port_probe(self.port);
        }
        let health = HTTPGetAction {
            path: Some("/health".into()),
            port: IntOrString::Int(self.port),
            ..HTTPGetAction::default()
        };
        Probe { http_get: Some(health), ..Probe::default() }
    }

    fn services(&self) -> Result<Vec<Companion>, FieldError> {
        let given = self.section.service.clone().unwrap_or_default();
        let service_type = one_of(
            "spec.dcgmExporter.service.type",
            &given.r#type,
            &["ClusterIP", "NodePort", "LoadBalancer"],
        )?;
        let field = "spec.dcgmExporter.service.internalTrafficPolicy";
        let traffic_policy = one_of(field, &given.internal_traffic_policy, &["Cluster", "Local"])?;
        let default = Endpoint::metrics(self.name, "gpu-metrics", PORT);
        let endpoint = Endpoint {
            target_port: self.port,
            service_type: service_type.unwrap_or(default.service_type),
            traffic_policy: traffic_policy.unwrap_or(default.traffic_policy),
            ..default
        };
        let mut all = vec![endpoint.service(self.context)];
        if let Some(monitor) = self.section.service_monitor.as_ref().filter(|it| it.enabled == Some(true)) {
            all.extend(endpoint.monitor(self.context, "app", "spec.dcgmExporter.serviceMonitor", monitor)?);
        }
        Ok(all)
    }
}
