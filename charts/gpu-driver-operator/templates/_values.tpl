{{/*
Conversions of single values. Those that give a map or a list print JSON.
None uses `default` or `if` on a user's value, which would lose false and zero.
*/}}

{{/* A scalar as text. Helm reads all numbers as floats, and would print large ones with an exponent. */}}
{{- define "value.text" -}}
{{- if kindIs "string" . }}{{ . }}{{ else if not (kindIs "invalid" .) }}{{ toJson . }}{{ end -}}
{{- end -}}

{{- define "value.textMap" -}}
{{- $texts := dict -}}
{{- range $key, $value := . }}{{ $_ := set $texts $key (include "value.text" $value) }}{{ end -}}
{{- toJson $texts -}}
{{- end -}}

{{- define "value.env" -}}
{{- $env := list -}}
{{- range . -}}
{{- $variable := deepCopy . -}}
{{- if hasKey . "value" }}{{ $_ := set $variable "value" (include "value.text" .value) }}{{ end -}}
{{- $env = append $env $variable -}}
{{- end -}}
{{- toJson $env -}}
{{- end -}}

{{/* A map without its null and empty entries. False and zero stay. */}}
{{- define "value.compact" -}}
{{- $kept := dict -}}
{{- range $key, $value := . -}}
{{- if not (has (toJson $value) (list "null" "\"\"" "[]" "{}")) }}{{ $_ := set $kept $key $value }}{{ end -}}
{{- end -}}
{{- toJson $kept -}}
{{- end -}}

{{/* repository, image and version as one reference. An image that has a tag or digest is used as it is. */}}
{{- define "value.imagePath" -}}
{{- $version := include "value.text" .version -}}
{{- list .repository .image | compact | join "/" -}}
{{- if and $version (not (regexMatch "[:@][^/]*$" .image)) -}}
{{- hasPrefix "sha256:" $version | ternary "@" ":" }}{{ $version -}}
{{- end -}}
{{- end -}}
