# What a first install gets where the values name no version. A driver that runs keeps its own.
driver: "595.91.07"
gds: "2.29.4"
gdrcopy: v2.6
