"""colcon builds a Python package from this file, not from a pyproject.toml."""

from setuptools import setup

setup(
    name="pi0_ros",
    version="0.3.0",
    packages=["pi0_ros"],
    data_files=[
        ("share/ament_index/resource_index/packages", ["resource/pi0_ros"]),
        ("share/pi0_ros", ["package.xml"]),
    ],
    entry_points={"console_scripts": ["policy = pi0_ros.__main__:main"]},
)
