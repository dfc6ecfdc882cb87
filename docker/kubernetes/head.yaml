# The head: gateway, HHEM and TCCL in one pod, with one state folder. See docs/deploy.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: uniorch-state}
spec:
  accessModes: [ReadWriteOnce]  # A block device: the job database must not be on a network file system.
  resources:
    requests: {storage: 200Gi}  # Jobs' models, data and checkpoints are kept here too.
---
apiVersion: v1
kind: Service
metadata: {name: uniorch}
spec:
  selector: {app.kubernetes.io/name: uniorch-head}
  ports:
    - {name: grpc, port: 7460, targetPort: grpc}
    - {name: page, port: 7464, targetPort: page}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: uniorch-head}
spec:
  replicas: 1
  strategy: {type: Recreate}  # Only one head may use the state folder.
  selector:
    matchLabels: {app.kubernetes.io/name: uniorch-head}
  template:
    metadata:
      labels: {app.kubernetes.io/name: uniorch-head}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # They would set variables that begin with UNIORCH_.
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: state, persistentVolumeClaim: {claimName: uniorch-state}}
        - {name: tmp, emptyDir: {}}
      initContainers:
        - name: setup
          image: uniorch-head
          command: [uniorch-setup, /var/lib/uniorch/join, uniorch]  # Add the names by which users reach the service.
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: state, mountPath: /var/lib/uniorch}
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: gateway
          image: uniorch-head
          args: [serve, gateway, --listen, "0.0.0.0:7460", --page, "0.0.0.0:7464"]
          ports:
            - {name: grpc, containerPort: 7460}
            - {name: page, containerPort: 7464}
          readinessProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
          livenessProbe:
            exec: {command: [uniorch, health, gateway, --alive]}
            periodSeconds: 30
            timeoutSeconds: 20
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext: *confined
          volumeMounts: *mounts
        - name: hhem
          image: uniorch-head
          args: [serve, hhem]
          livenessProbe:
            exec: {command: [uniorch, health, hhem, --alive]}
            periodSeconds: 30
            timeoutSeconds: 20
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext: *confined
          volumeMounts: *mounts
        - name: tccl
          image: uniorch-head
          args: [serve, tccl]
          livenessProbe:
            exec: {command: [uniorch, health, tccl, --alive]}
            periodSeconds: 30
            timeoutSeconds: 20
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext: *confined
          volumeMounts: *mounts
