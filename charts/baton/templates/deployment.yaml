{{- $openShift := or .Values.openShift (.Capabilities.APIVersions.Has "security.openshift.io/v1") -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "baton.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "baton.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "baton.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "baton.name" . }}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        {{- if not $openShift }}
        runAsUser: 65532
        runAsGroup: 65532
        {{- end }}
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          image: {{ include "baton.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - --image={{ include "baton.image" . }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            - --lease={{ include "baton.name" . }}
            {{- if .Values.singleNamespace }}
            - --namespace={{ .Release.Namespace }}
            {{- end }}
          env:
            - name: BATON_LOG_FORMAT
              value: json
            - name: BATON_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: BATON_METRICS_PORT
              value: "9000"
            {{- /* Variables, since an older image ignores one that it does not know. */}}
            {{- range $name, $value := dict "BATON_CUDA_IMAGE" .Values.image.cuda "BATON_UPGRADE_PODS" .Values.upgradePods "BATON_NO_FIXED_USER" $openShift }}
            {{- if $value }}
            - name: {{ $name }}
              value: {{ quote $value }}
            {{- end }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9000}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml .Values.resources | nindent 12 }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
