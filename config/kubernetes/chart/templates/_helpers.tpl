{{- define "swml.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "swml.secret" -}}
{{ .Values.existingSecret | default .Release.Name }}
{{- end }}

{{/* A list repeats its flag, true gives the bare flag, and false or null leaves it out. */}}
{{- define "swml.flags" -}}
{{- range $key, $setting := .Values.settings }}
{{- if has (replace "_" "-" $key) (list "listen" "metrics" "token-file") }}
{{- fail (printf "the chart sets %s itself: take it out of settings" $key) }}
{{- end }}
{{- range $value := kindIs "slice" $setting | ternary $setting (list $setting) }}
{{- $flag := print "--" (replace "_" "-" $key) }}
{{- if kindIs "string" $value }}
- {{ print $flag "=" $value | quote }}
{{- else if not (or (kindIs "bool" $value) (kindIs "invalid" $value)) }}
- {{ print $flag "=" (toJson $value) | quote }}
{{- else if $value }}
- {{ quote $flag }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
