# Agents of one kind. Each pod is a node with a lasting name. They start once the secret uniorch-join exists.
apiVersion: v1
kind: Service
metadata: {name: uniorch-cpu}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: uniorch-cpu}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: uniorch-cpu}
spec:
  replicas: 2
  serviceName: uniorch-cpu
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: uniorch-cpu}
  template:
    metadata:
      labels: {app.kubernetes.io/name: uniorch-cpu}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: state, emptyDir: {}}  # It also holds the cache of jobs' files.
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
        - name: join
          secret:
            secretName: uniorch-join
            items: [{key: ca.pem, path: ca.pem}]
      containers:
        - name: agent
          image: uniorch-cpu
          args: [serve, hal, --listen, "0.0.0.0:7463", --head, "uniorch:7460", --ca, /join/ca.pem]
          env:
            - name: UNIORCH_TOKEN
              valueFrom:
                secretKeyRef: {name: uniorch-join, key: token}
          resources:
            # One device for each whole core. With a vendor image, ask for its chips too, as in nvidia.com/gpu: 8.
            limits: {cpu: 4, memory: 16Gi}
          livenessProbe:
            exec: {command: [uniorch, health, hal, --alive]}
            initialDelaySeconds: 60
            periodSeconds: 30
            timeoutSeconds: 20
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/uniorch}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: join, mountPath: /join, readOnly: true}
