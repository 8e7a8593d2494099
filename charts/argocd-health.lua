-- Argo CD's health check for NVIDIADriver, ClusterPolicy and GPUCluster. docs/gitops.md says how to install it.
-- It calls no library function, so it does not need useOpenLibs.

---@class Condition
---@field type string
---@field status string
---@field reason string
---@field message string?
---@field observedGeneration integer?

---@class Health
---@field status "Healthy"|"Progressing"|"Suspended"|"Degraded"
---@field message string

-- The reasons for which a rollout stands still as it was asked to.
---@type table<string, boolean>
local HELD = { Paused = true, AwaitingPromotion = true, OutsideWindow = true, AutoUpgradeOff = true }
local WAITS_FOR_DRIVERS = "ClusterPolicy is not ready; NVIDIADriver upgrade has not completed"

local status = obj.status or {}

---@param kind string
---@return Condition?
local function find(kind)
  local conditions = status.conditions or {}
  for index = 1, #conditions do
    if conditions[index].type == kind then
      return conditions[index]
    end
  end
  return nil
end

---@param verdict "Healthy"|"Progressing"|"Suspended"|"Degraded"
---@param condition Condition
---@return Health
local function health(verdict, condition)
  return { status = verdict, message = condition.reason .. ": " .. (condition.message or "") }
end

---@return boolean
local function components_are_ready()
  local components = status.components or {}
  for index = 1, #components do
    if components[index].state ~= "ready" then
      return false
    end
  end
  return true
end

-- NVIDIA's operator leaves conditions without a generation, and those do not count either.
local ready = find("Ready")
if ready == nil or ready.observedGeneration ~= obj.metadata.generation then
  return { status = "Progressing", message = "The operator has not seen this spec yet" }
end
if ready.status == "True" then
  return health("Healthy", ready)
end

local stalled = find("Stalled")
if stalled ~= nil and stalled.status == "True" then
  return health("Degraded", stalled)
end

local cause = find("Reconciling") or find("Error") or ready
if HELD[cause.reason] or status.state == "disabled" then
  return health("Suspended", cause)
end
-- An Application shows its worst resource, so Progressing here would hide that an NVIDIADriver is Suspended.
if cause.message == WAITS_FOR_DRIVERS and components_are_ready() then
  return { status = "Healthy", message = "Its components are ready. Each NVIDIADriver reports its own rollout" }
end
return health("Progressing", cause)
