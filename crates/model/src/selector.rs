use std::fmt;
use std::str::FromStr;

use k8s_openapi::api::core::v1::NodeSelectorRequirement;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::{Labels, syntax};

/// A label selector: every requirement must hold. The empty one matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector(Vec<Requirement>);

/// A condition on one label.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Requirement {
    key: String,
    test: Test,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Test {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    DoesNotExist,
    Above(i64),
    Below(i64),
}

/// Why a selector cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SelectorError {
    /// A key is not a label key.
    #[error("{0:?} is not a label key; write a selector such as `app=train,tier!=test`")]
    Key(String),
    /// A value is not a label value.
    #[error("{0:?} is not a label value; use at most 63 letters, digits, `-`, `_` and `.`")]
    Value(String),
    /// An operator is unknown, or has the wrong values.
    #[error(
        "{0:?} is not a requirement; In and NotIn take values, Exists and DoesNotExist none, Gt and Lt one number"
    )]
    Requirement(String),
}

impl Requirement {
    /// A requirement as Kubernetes objects spell it.
    pub fn new(key: &str, operator: &str, values: &[String]) -> Result<Self, SelectorError> {
        if !syntax::is_label_key(key) {
            return Err(SelectorError::Key(key.into()));
        }
        if let Some(value) = values.iter().find(|value| !syntax::is_label_value(value)) {
            return Err(SelectorError::Value(value.clone()));
        }
        let test = match (operator, values) {
            ("In", [_, ..]) => Some(Test::In(values.to_vec())),
            ("NotIn", [_, ..]) => Some(Test::NotIn(values.to_vec())),
            ("Exists", []) => Some(Test::Exists),
            ("DoesNotExist", []) => Some(Test::DoesNotExist),
            ("Gt", [number]) => number.parse().ok().map(Test::Above),
            ("Lt", [number]) => number.parse().ok().map(Test::Below),
            _ => None,
        };
        let test = test
            .ok_or_else(|| SelectorError::Requirement(format!("{key} {operator} ({})", values.join(","))))?;
        Ok(Self { key: key.into(), test })
    }

    /// The requirement that `key` has `value`.
    pub fn equal(key: &str, value: &str) -> Result<Self, SelectorError> {
        Self::new(key, "In", &[value.into()])
    }

    /// The label that it tests.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The one value that satisfies it, if there is just one.
    pub fn only_value(&self) -> Option<&str> {
        match &self.test {
            Test::In(values) if values.len() == 1 => values.first().map(String::as_str),
            _ => None,
        }
    }

    /// Whether a label with this value, or an absent one, satisfies it.
    pub fn accepts(&self, value: Option<&str>) -> bool {
        let among = |values: &[String]| values.iter().any(|other| Some(other.as_str()) == value);
        let number = || value?.parse::<i64>().ok();
        match &self.test {
            Test::In(values) => among(values),
            Test::NotIn(values) => !among(values),
            Test::Exists => value.is_some(),
            Test::DoesNotExist => value.is_none(),
            Test::Above(limit) => number().is_some_and(|number| number > *limit),
            Test::Below(limit) => number().is_some_and(|number| number < *limit),
        }
    }

    /// Stands for a requirement that cannot be read: nothing satisfies it.
    pub(crate) fn never() -> Self {
        Self { key: String::new(), test: Test::In(Vec::new()) }
    }

    fn parse(text: &str) -> Result<Self, SelectorError> {
        let list = |values: &str| values.split(',').map(|value| value.trim().to_owned()).collect::<Vec<_>>();
        if let Some((head, values)) = text.strip_suffix(')').and_then(|text| text.split_once('(')) {
            return match head.split_whitespace().collect::<Vec<_>>()[..] {
                [key, "in"] => Self::new(key, "In", &list(values)),
                [key, "notin"] => Self::new(key, "NotIn", &list(values)),
                _ => Err(SelectorError::Key(head.trim().into())),
            };
        }
        for (sign, operator) in [("!=", "NotIn"), ("==", "In"), ("=", "In"), (">", "Gt"), ("<", "Lt")] {
            if let Some((key, value)) = text.split_once(sign) {
                return Self::new(key.trim(), operator, &[value.trim().into()]);
            }
        }
        match text.strip_prefix('!') {
            Some(key) => Self::new(key.trim(), "DoesNotExist", &[]),
            None => Self::new(text, "Exists", &[]),
        }
    }
}

impl TryFrom<&NodeSelectorRequirement> for Requirement {
    type Error = SelectorError;

    fn try_from(given: &NodeSelectorRequirement) -> Result<Self, SelectorError> {
        Self::new(&given.key, &given.operator, given.values.as_deref().unwrap_or_default())
    }
}

impl Selector {
    /// Whether `labels` satisfy every requirement.
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| requirement.accepts(labels.get(&requirement.key)))
    }

    /// Its requirements.
    pub fn requirements(&self) -> &[Requirement] {
        &self.0
    }

    /// Whether it has no requirement.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromIterator<Requirement> for Selector {
    fn from_iter<I: IntoIterator<Item = Requirement>>(requirements: I) -> Self {
        Self(requirements.into_iter().collect())
    }
}

impl From<&LabelSelector> for Selector {
    fn from(given: &LabelSelector) -> Self {
        let labels = given.match_labels.iter().flatten().map(|(key, value)| Requirement::equal(key, value));
        let expressions = given.match_expressions.iter().flatten();
        let expressions = expressions.map(|each| {
            Requirement::new(&each.key, &each.operator, each.values.as_deref().unwrap_or_default())
        });
        labels.chain(expressions).map(|parsed| parsed.unwrap_or_else(|_| Requirement::never())).collect()
    }
}

/// Reads the syntax of `kubectl --selector`.
impl FromStr for Selector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut in_list = false;
        let separates = |c: char| {
            in_list = (in_list || c == '(') && c != ')';
            c == ',' && !in_list
        };
        text.split(separates).map(|part| Requirement::parse(part.trim())).collect()
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Requirement { key, test }) in self.0.iter().enumerate() {
            f.write_str(if index == 0 { "" } else { "," })?;
            match test {
                Test::In(values) if values.len() == 1 => write!(f, "{key}={}", values.concat()),
                Test::In(values) => write!(f, "{key} in ({})", values.join(",")),
                Test::NotIn(values) => write!(f, "{key} notin ({})", values.join(",")),
                Test::Exists => write!(f, "{key}"),
                Test::DoesNotExist => write!(f, "!{key}"),
                Test::Above(limit) => write!(f, "{key}>{limit}"),
                Test::Below(limit) => write!(f, "{key}<{limit}"),
            }?;
        }
        Ok(())
    }
}
