"""Finding the image in ECR, before a deployment spends ten minutes learning that it cannot."""

from stoker_aws._account import Account, AwsError
from stoker_aws._hosting import Image

_DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
_OTHER_MANIFESTS = [
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
]


def pin_image(account: Account, address: str) -> str:
    """The address by digest. By tag, a newly pushed image would not count as a change."""
    image = Image.parse(address)
    if image.region != account.region:
        raise AwsError(
            f"The image is in {image.region}, and SageMaker in {account.region} cannot pull it. "
            f"Give --region {image.region}, or push it to {account.region}."
        )
    wanted = {"imageDigest": image.digest} if image.digest else {"imageTag": image.tag or "latest"}
    found = account.client("ecr").batch_get_image(
        registryId=image.account_id,
        repositoryName=image.repository,
        imageIds=[wanted],
        acceptedMediaTypes=[_DOCKER_MANIFEST, *_OTHER_MANIFESTS],
    )["images"]
    if not found:
        raise AwsError(f"There is no image {address}. Push it with `stoker build --push`.")
    if (manifest := found[0].get("imageManifestMediaType")) in _OTHER_MANIFESTS:
        account.say(
            f"Warning: the image's manifest is {manifest}, which SageMaker has been known to "
            "refuse. `stoker build --push` pushes the kind that it takes."
        )
    return f"{image.registry}/{image.repository}@{found[0]['imageId']['imageDigest']}"
