import pytest

from tests.review.town import area, frame, mapped


@pytest.fixture(scope="package")
def town(tmp_path_factory):
    """The folder of the town's map. Its zones are a large one, a small one and one beyond the imagery."""
    folder = tmp_path_factory.mktemp("town")
    zones = frame(
        [area(0, 0, 400, 370), area(0, 370, 100, 400), area(900, 0, 950, 50)], name=["large", "small", "far"]
    )
    mapped(folder, out=folder / "map", zones=zones, zone_field="name")
    return folder / "map"
