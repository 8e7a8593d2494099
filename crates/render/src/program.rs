//! What a container runs, and how a component's section says so.

use std::collections::BTreeMap;

use gpu_driver_api::{FieldError, Resources, Variable};
use gpu_driver_model::syntax;
use k8s_openapi::api::core::v1::ResourceRequirements;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::{Value, json};

use crate::fields::{DEFAULT_PULL_POLICY, pull_policy, text};
use crate::image::Parts;
use crate::quantity;

/// Reads the [`Program`] of a section. The sections are of different types that have the same fields.
macro_rules! program {
    ($path:expr, $section:expr) => {
        $crate::program::Program::read($path, &$section.env, &$section.resources).and_then(|program| {
            program.started_with(&$section.args, $section.host_network).pulled_with(
                $path,
                &$section.image_pull_policy,
                &$section.image_pull_secrets,
            )
        })
    };
}

/// Reads the [`Image`] of a section, given the site and the name of its field in `Fallbacks`.
macro_rules! image {
    ($path:expr, $section:expr, $site:expr, $name:ident) => {
        $crate::program::Image::read(
            $path,
            [&$section.repository, &$section.image, &$section.version],
            [&$site.fallbacks.$name, &$site.default_images.$name],
        )
    };
}

pub(crate) use {image, program};

/// The image of a component.
#[derive(Clone, Debug)]
pub(crate) struct Image {
    pub(crate) reference: String,
    /// As much of it as the spec says. The rest comes from the operator's environment, and restarts nothing.
    pub(crate) in_spec: Value,
}

impl Image {
    pub(crate) fn read(
        path: &str,
        parts: [&Option<String>; 3],
        fallbacks: [&String; 2],
    ) -> Result<Self, FieldError> {
        let fallback = fallbacks.into_iter().find(|it| !it.is_empty()).map_or("", String::as_str);
        let [repository, image, version] = parts;
        let some = || json!({"repository": repository, "image": image, "version": version});
        Ok(Self {
            reference: Parts::new(path, parts).or(fallback)?,
            in_spec: Parts::new(path, parts).or("").map_or_else(|_| some(), Value::from),
        })
    }
}

/// Variables by name. Of a repeated name the last value counts.
#[derive(Clone, Debug, Default)]
pub(crate) struct Env(Vec<(String, String)>);

impl Env {
    pub(crate) fn read(path: &str, given: &Option<Vec<Variable>>) -> Result<Self, FieldError> {
        let mut env = Self::default();
        for variable in given.iter().flatten() {
            let name = text(&variable.name);
            let error = |problem: String| Err(FieldError::new(format!("{path}.env"), problem));
            if name.is_empty() || !name.chars().all(|c| c.is_ascii_graphic() && c != '=') {
                return error(format!("{name:?} is not a variable's name; use letters, digits and `_`"));
            }
            if let Some(field) = variable.other.keys().next() {
                return error(format!("{name} has the field {field:?}; give only a name and a value"));
            }
            env.take(name);
            env.0.push((name.into(), text(&variable.value).into()));
        }
        Ok(env)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.iter().find(|(other, _)| *other == name).map(|(_, value)| value)
    }

    pub(crate) fn take(&mut self, name: &str) -> Option<String> {
        let index = self.0.iter().position(|(other, _)| other == name)?;
        Some(self.0.remove(index).1)
    }

    /// The port in a variable that holds one, alone or after an address.
    pub(crate) fn port(&self, path: &str, name: &str) -> Result<Option<i32>, FieldError> {
        let Some(value) = self.get(name).filter(|it| !it.is_empty()) else { return Ok(None) };
        match value.rsplit(':').next().map(str::parse::<u16>) {
            Some(Ok(port @ 1..)) => Ok(Some(port.into())),
            _ => Err(FieldError::new(
                format!("{path}.env {name}"),
                format!("{value:?} names no port; end it in a number from 1 to 65535"),
            )),
        }
    }

    /// Sorted, so that a new order restarts nothing.
    pub(crate) fn settings(&self) -> Value {
        let mut pairs: Vec<_> = self.iter().collect();
        pairs.sort_unstable();
        json!(pairs)
    }
}

/// How a program is run.
#[derive(Clone, Debug, Default)]
pub(crate) struct Program {
    pub(crate) env: Env,
    pub(crate) args: Vec<String>,
    pub(crate) limits: BTreeMap<String, Quantity>,
    pub(crate) requests: BTreeMap<String, Quantity>,
    pub(crate) host_network: bool,
    /// `None` for the default.
    pub(crate) pull_policy: Option<String>,
    pub(crate) pull_secrets: Vec<String>,
}

impl Program {
    pub(crate) fn read(
        path: &str,
        env: &Option<Vec<Variable>>,
        resources: &Option<Resources>,
    ) -> Result<Self, FieldError> {
        let resources = resources.clone().unwrap_or_default();
        let limits = amounts(&format!("{path}.resources.limits"), resources.limits)?;
        let requests = amounts(&format!("{path}.resources.requests"), resources.requests)?;
        for (name, request) in &requests {
            if limits
                .get(name)
                .is_some_and(|limit| quantity::thousandths(limit) < quantity::thousandths(request))
            {
                let problem = format!("{name:?} is above its limit; lower the request or raise the limit");
                return Err(FieldError::new(format!("{path}.resources.requests"), problem));
            }
        }
        Ok(Self { env: Env::read(path, env)?, limits, requests, ..Self::default() })
    }

    pub(crate) fn started_with(self, args: &Option<Vec<String>>, host_network: Option<bool>) -> Self {
        Self { args: args.clone().unwrap_or_default(), host_network: host_network == Some(true), ..self }
    }

    pub(crate) fn pulled_with(
        self,
        path: &str,
        policy: &Option<String>,
        secrets: &Option<Vec<String>>,
    ) -> Result<Self, FieldError> {
        let policy = pull_policy(path, policy)?;
        let pull_secrets: Vec<_> =
            secrets.iter().flatten().filter(|name| !name.is_empty()).cloned().collect();
        if let Some(name) = pull_secrets.iter().find(|name| !syntax::is_object_name(name)) {
            let problem =
                format!("{name:?} is not a Secret's name; use lower-case letters, digits, `-` and `.`");
            return Err(FieldError::new(format!("{path}.imagePullSecrets"), problem));
        }
        Ok(Self { pull_policy: (policy != DEFAULT_PULL_POLICY).then(|| policy.into()), pull_secrets, ..self })
    }

    /// For a container beside the program, which shares only its resources and the way that its image is pulled.
    pub(crate) fn without_arguments(&self) -> Self {
        Self { env: Env::default(), args: Vec::new(), ..self.clone() }
    }

    pub(crate) fn resources(&self) -> Option<ResourceRequirements> {
        let [limits, requests] =
            [&self.limits, &self.requests].map(|map| (!map.is_empty()).then(|| map.clone()));
        (limits.is_some() || requests.is_some()).then(|| ResourceRequirements {
            limits,
            requests,
            ..Default::default()
        })
    }

    /// What of it needs a new pod.
    pub(crate) fn settings(&self) -> Value {
        let amounts = |map: &BTreeMap<String, Quantity>| -> BTreeMap<_, _> {
            map.iter()
                .map(|(name, it)| (name.clone(), quantity::thousandths(it).map(|it| it.to_string())))
                .collect()
        };
        json!({
            "env": self.env.settings(), "args": self.args, "hostNetwork": self.host_network,
            "limits": amounts(&self.limits), "requests": amounts(&self.requests), "pullPolicy": self.pull_policy,
        })
    }
}

fn amounts(
    field: &str,
    given: Option<BTreeMap<String, Quantity>>,
) -> Result<BTreeMap<String, Quantity>, FieldError> {
    let read = |(name, amount): (String, Quantity)| match quantity::canonical(&amount) {
        Some(amount) if syntax::is_label_key(&name) => Ok((name, amount)),
        _ => Err(FieldError::new(
            field,
            format!(
                "{name:?}: {:?} is not an amount of a resource; write one such as memory: 512Mi",
                amount.0
            ),
        )),
    };
    given.into_iter().flatten().map(read).collect()
}
