/// Declares an object of a resource in which every field is optional, so each type is written
/// without its `Option`. A closing `..` keeps the fields that are not listed.
macro_rules! section {
    (@emit $(#[$meta:meta])* $name:ident { $($(#[$attr:meta])* $field:ident: $type:ty,)* } $($rest:tt)*) => {
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        $(#[$meta])*
        #[serde(rename_all = "camelCase")]
        #[non_exhaustive]
        pub struct $name {
            $(
                $(#[$attr])*
                #[serde(skip_serializing_if = "Option::is_none")]
                pub $field: Option<$type>,
            )*
            $($rest)*
        }
    };
    ($(#[$meta:meta])* pub struct $name:ident $fields:tt ..) => {
        section!(@emit $(#[$meta])* $name $fields
            /// The fields that this operator does not read, kept as they are.
            #[serde(flatten)]
            pub other: std::collections::BTreeMap<String, serde_json::Value>,
        );
    };
    ($(#[$meta:meta])* pub struct $name:ident $fields:tt) => {
        section!(@emit $(#[$meta])* $name $fields);
    };
}

/// Declares the section of a component that runs one program: the fields that all such sections have, and
/// then its own.
macro_rules! component {
    ($(#[$meta:meta])* pub struct $name:ident { $($own:tt)* }) => {
        section! {
            $(#[$meta])*
            pub struct $name {
                $($own)*
                /// Registry and path of its image.
                repository: String,
                /// Name of its image, or a whole reference.
                image: String,
                /// Tag or `sha256:` digest of its image.
                version: String,
                /// `Always`, `Never` or `IfNotPresent` (the default).
                image_pull_policy: String,
                /// Names of pull secrets.
                image_pull_secrets: Vec<String>,
                /// Compute resources of its containers.
                resources: crate::Resources,
                /// Arguments of its program.
                args: Vec<String>,
                /// Environment of its program. A variable replaces a built-in one of the same name.
                env: Vec<crate::Variable>,
                /// Runs its pods in the host's network.
                host_network: bool,
            } ..
        }
    };
}

/// Declares an enum whose variants each have one fixed spelling in the cluster.
macro_rules! names {
    ($(#[$meta:meta])* pub enum $name:ident { $($(#[$attr:meta])* $variant:ident = $text:literal,)* }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        $(#[$meta])*
        #[non_exhaustive]
        pub enum $name {
            $($(#[$attr])* #[serde(rename = $text)] $variant,)*
        }

        impl $name {
            /// Every value, in the order of declaration.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The spelling used in the cluster.
            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }

            /// The value with this spelling, if there is one.
            pub fn parse(text: &str) -> Option<Self> {
                match text {
                    $($text => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}
