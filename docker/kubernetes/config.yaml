---
# After an edit: kubectl exec deploy/batchwell-gateway -- batchwell reload grpc://127.0.0.1:50051
# Mount it as a folder, never with subPath, which would not follow edits.
apiVersion: v1
kind: ConfigMap
metadata:
  name: batchwell
  labels: {app.kubernetes.io/name: batchwell}
data:
  # The image holds these figures. For your own data, see the `data` volume in gateway.yaml.
  pipelines.yaml: |
    pipelines:
      pose:
        source:
          type: coco
          annotations: ${BATCHWELL_DEMO}/annotations/person_keypoints.json
          images: ${BATCHWELL_DEMO}/images
        recipe: {type: openpose}
