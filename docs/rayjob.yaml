# A RayJob for KubeRay, after its own guides. It has never been run.
#
# Build one image with your project, ray[default] and runward's extras `ray` and `s3`. The program
# runs on the head, so the run's folder needs a volume that outlives the head. Call fit(), since the
# job ends when its program does, and name the run: the same RayJob, made again, then goes on from
# the last checkpoint. Worker pods must reach each other on any port.
#
#     kubectl exec HEAD_POD -- runward status resnet
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: resnet
spec:
  entrypoint: python /app/train.py   # With backend="ray" and storage_path="s3://bucket/runs".
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}   # No workers on the head.
      template:
        spec:
          containers:
            - name: head
              image: my-image
              env: [{name: RUNWARD_STORAGE, value: /runs}]
              envFrom: [{secretRef: {name: s3-keys}}]
              volumeMounts: [{name: runs, mountPath: /runs}]
          volumes:
            - {name: runs, persistentVolumeClaim: {claimName: runs}}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: my-image
                resources:
                  limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 2}
